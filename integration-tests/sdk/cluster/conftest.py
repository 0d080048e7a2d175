"""Three nodes and two gateways for all these tests. Each leaves them as it found them."""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from relay import Relay
from s3 import S3Node, seaweedfs
from servers import Registry
from store.stock import Stocked, stock

pytest.register_assert_rewrite("cluster.site", "cluster.steps")
from cluster.site import OWN_ADDRESS, Site
from cluster.steps import delete_snapshots

PREFIX = "cluster"


@pytest.fixture(scope="package")
def _site(tmp_path_factory: pytest.TempPathFactory, registry: Registry) -> Iterator[tuple[Site, Stocked]]:
    if not (os.environ.get("AENV_WEED") and os.environ.get("AENV_KUBERNETES")):
        warnings.warn("!!! THE CLUSTER WAS NOT TESTED: there is no SeaweedFS or no Kubernetes !!!", stacklevel=1)
        pytest.skip("there is no SeaweedFS or no Kubernetes")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as bucket:
        # None of the cluster's nodes has any of it.
        with S3Node(bucket, PREFIX) as builder:
            template = stock(builder, registry, "stock", large=24, small=1)
        with Site(bucket, PREFIX) as site:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda _: site.add_node(), range(3)))
            site.add_gateway()
            site.add_gateway()
            yield site, template


@pytest.fixture
def site(_site: tuple[Site, Stocked]) -> Iterator[Site]:
    site = _site[0]
    site.await_ready()
    yield site
    site.print_logs()
    gateway = site.gateways[0]
    # A test that fails half way must not fail the others.
    for node in site.nodes:
        if gateway.states().get(node.name) != "ready":
            node.start()
            node.call("DELETE", "/node/drain", 204)
    site.await_ready()
    for sandbox in gateway.call("GET", "/v2/sandboxes", 200):
        gateway.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}", 204)
    delete_snapshots(gateway)


@pytest.fixture(scope="package")
def image(_site: tuple[Site, Stocked], busybox_image: str) -> Iterator[str]:
    """A small one, at an address that the nodes reach."""
    with Relay(5000, host=OWN_ADDRESS, port=5000):
        yield busybox_image.replace("127.0.0.1", OWN_ADDRESS)


@pytest.fixture
def template(_site: tuple[Site, Stocked]) -> Stocked:
    return _site[1]
