"""Three nodes and two gateways for all these tests. Each leaves them as it found them."""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from relay import Relay
from s3 import S3Node, seaweedfs
from servers import Registry
from store.data_template import DataTemplate, build_template

pytest.register_assert_rewrite("cluster.harness", "cluster.steps")
from cluster.harness import OWN_ADDRESS, Cluster
from cluster.steps import delete_snapshots

PREFIX = "cluster"


@pytest.fixture(scope="package")
def _cluster(tmp_path_factory: pytest.TempPathFactory, registry: Registry) -> Iterator[tuple[Cluster, DataTemplate]]:
    if not (os.environ.get("AENV_WEED") and os.environ.get("AENV_KUBERNETES")):
        warnings.warn("!!! THE CLUSTER WAS NOT TESTED: there is no SeaweedFS or no Kubernetes !!!", stacklevel=1)
        pytest.skip("there is no SeaweedFS or no Kubernetes")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as bucket:
        # A separate node builds the template, so that none of the cluster's nodes has its data cached.
        with S3Node(bucket, PREFIX) as builder:
            template = build_template(builder, registry, "stock", large=24, small=1)
        with Cluster(bucket, PREFIX) as cluster:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda _: cluster.add_node(), range(3)))
            cluster.add_gateway()
            cluster.add_gateway()
            yield cluster, template


@pytest.fixture
def cluster(_cluster: tuple[Cluster, DataTemplate]) -> Iterator[Cluster]:
    cluster = _cluster[0]
    cluster.await_ready()
    yield cluster
    cluster.print_logs()
    gateway = cluster.gateways[0]
    # A test that fails half way must not fail the others.
    for node in cluster.nodes:
        if gateway.states().get(node.name) != "ready":
            node.start()
            node.call("DELETE", "/node/drain", 204)
    cluster.await_ready()
    for sandbox in gateway.call("GET", "/v2/sandboxes", 200):
        gateway.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}", 204)
    delete_snapshots(gateway)


@pytest.fixture(scope="package")
def image(_cluster: tuple[Cluster, DataTemplate], busybox_image: str) -> Iterator[str]:
    """Yields a small image, at an address that the nodes can reach."""
    with Relay(5000, host=OWN_ADDRESS, port=5000):
        yield busybox_image.replace("127.0.0.1", OWN_ADDRESS)


@pytest.fixture
def template(_cluster: tuple[Cluster, DataTemplate]) -> DataTemplate:
    return _cluster[1]
