"""One store for all these tests, as a store's first boot is the slowest step. Each test adds empty nodes to it."""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from s3 import Bucket, S3Node, seaweedfs
from servers import Registry

pytest.register_assert_rewrite("store.data_template")
from store.data_template import PREFIX, DataTemplate, build_template

EmptyNode = Callable[..., S3Node]


@pytest.fixture(scope="package")
def bucket(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Bucket]:
    if not os.environ.get("AENV_WEED"):
        warnings.warn("!!! THE STORE WAS NOT TESTED ON S3: AENV_WEED names no SeaweedFS !!!", stacklevel=1)
        pytest.skip("there is no SeaweedFS")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket


@pytest.fixture(scope="package")
def _builder(bucket: Bucket) -> Iterator[S3Node]:
    with S3Node(bucket, PREFIX) as node:
        yield node


@pytest.fixture
def builder(_builder: S3Node) -> Iterator[S3Node]:
    """The node that made the templates, and so has all their data."""
    yield _builder
    _builder.print_logs()
    for sandbox in _builder.call("GET", "/sandboxes", 200):
        _builder.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}", 204)


@pytest.fixture(scope="package")
def templates(_builder: S3Node, registry: Registry) -> list[DataTemplate]:
    # Seeded, as the bytes decide where the store cuts its pieces, and so how many of them a copy shares.
    def one(seed: int) -> DataTemplate:
        return build_template(_builder, registry, f"stock-{seed}", seed, large=20, medium=6, small=1)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(one, range(3)))


@pytest.fixture
def template(templates: list[DataTemplate]) -> DataTemplate:
    return templates[0]


@pytest.fixture
def empty_node(bucket: Bucket) -> Iterator[EmptyNode]:
    with ExitStack() as stack:

        def start(**settings: str) -> S3Node:
            node = stack.enter_context(S3Node(bucket, PREFIX, **settings))
            stack.callback(node.print_logs)
            return node

        yield start
