"""When what a guest writes to a volume is on the node's disk."""

import os
import subprocess

import pytest
from building import lines
from e2b import Volume
from node_host import on_node
from states import Tracker, is_gone
from waiting import wait_until

# By `cachestat`, the pages of a folder's files that are dirty or being written.
UNSYNCED_PAGES = """
for (glob "$ENV{AENV_HOME}/server/volumes-v1/$ARGV[0]/data/*") {
    open my $file, "<", $_ or die "$_: $!";
    my ($range, $counts) = ("\\0" x 16, "\\0" x 40);
    syscall(451, fileno $file, $range, $counts, 0) == 0 or print("unknown"), exit;
    my (undef, $dirty, $writing) = unpack "Q3", $counts;
    $pages += $dirty + $writing;
}
print $pages
"""


def test_sync_waits_for_the_nodes_disk_and_the_rest_follows_unasked(volume: Volume, tracker: Tracker) -> None:
    def unsynced_pages() -> str:
        return on_node("perl", "-e", UNSYNCED_PAGES, volume.volume_id)

    sandbox = tracker.create(volume_mounts={"/data": volume})
    # The agent's own write is the first.
    sandbox.files.write("/data/uploaded", "text")
    if unsynced_pages() == "unknown":
        pytest.skip("NOT TESTED here: the node's kernel has no cachestat, which came with Linux 6.5")
    for turn in range(4):
        lines(sandbox, f"echo a >/data/{turn}; sync; dd if=/dev/zero of=/data/{turn} bs=1K count=50 status=none; sync")
        assert unsynced_pages() == "0"
    lines(sandbox, "echo more >>/data/0")
    sandbox.kill()
    wait_until(lambda: unsynced_pages() == "0")


def test_a_volume_keeps_what_was_written_before_a_sync_through_a_power_cut(volume: Volume, tracker: Tracker) -> None:
    if "AENV_CUT_POWER" not in os.environ:
        pytest.skip("NOT TESTED here: only the lab's power can be cut")
    sandbox = tracker.create(volume_mounts={"/data": volume})
    lines(sandbox, "cd /data; mkdir folder; seq 9999 >draft; mv draft folder/file; sync")
    subprocess.run([os.environ["AENV_CUT_POWER"]], check=True)
    wait_until(lambda: is_gone(sandbox))
    assert volume.read_file("/folder/file").split() == [str(number) for number in range(1, 10000)]
