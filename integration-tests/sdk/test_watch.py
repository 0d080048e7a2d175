"""Directory watches. The synchronous SDK polls, and the asynchronous one streams."""

import asyncio

import pytest
from e2b import AsyncSandbox, FileNotFoundException, FilesystemEvent, InvalidArgumentException, Sandbox, WatchHandle
from waiting import PATIENCE_SECONDS


def changes(watch: WatchHandle) -> list[tuple[str, str]]:
    return [(event.type.name, event.name) for event in watch.get_new_events()]


def test_an_upload_is_three_events_on_the_very_next_poll(sbx: Sandbox, folder: str) -> None:
    watch = sbx.files.watch_dir(folder)
    sbx.files.write(f"{folder}/f", "x")
    assert changes(watch) == [("CREATE", "f"), ("CHMOD", "f"), ("WRITE", "f")]
    assert changes(watch) == []
    watch.stop()


@pytest.mark.machine_only
def test_a_plain_watch_sees_one_level(sbx: Sandbox, folder: str) -> None:
    sbx.commands.run("mkdir sub; touch a", cwd=folder)
    watch = sbx.files.watch_dir(folder, include_entry=True)
    sbx.commands.run("touch sub/unseen; mv a b", cwd=folder)
    renamed, created = watch.get_new_events()
    assert (renamed.type.name, renamed.name, renamed.entry) == ("RENAME", "a", None)
    assert created.entry is not None and (created.type.name, created.entry.path) == ("CREATE", f"{folder}/b")
    sbx.files.remove(f"{folder}/b")
    assert changes(watch) == [("REMOVE", "b")]
    watch.stop()


@pytest.mark.machine_only
def test_a_recursive_watch_follows_new_and_moved_folders(sbx: Sandbox, folder: str) -> None:
    watch = sbx.files.watch_dir(folder, recursive=True)
    sbx.commands.run("mkdir -p a/b && echo x > a/b/f", cwd=folder)
    assert {("CREATE", "a"), ("CREATE", "a/b"), ("CREATE", "a/b/f"), ("WRITE", "a/b/f")} == set(changes(watch))

    sbx.files.rename(f"{folder}/a", f"{folder}/z")
    assert changes(watch) == [("RENAME", "a"), ("CREATE", "z")]
    sbx.files.remove(f"{folder}/z/b/f")
    assert changes(watch) == [("REMOVE", "z/b/f")]
    watch.stop()


@pytest.mark.machine_only
def test_only_a_folder_can_be_watched(sbx: Sandbox, folder: str) -> None:
    with pytest.raises(FileNotFoundException):
        sbx.files.watch_dir(f"{folder}/missing")
    with pytest.raises(InvalidArgumentException):
        sbx.files.watch_dir("/etc/passwd")


@pytest.mark.machine_only
def test_a_streamed_watch_delivers_every_event_in_order(sbx: Sandbox, folder: str) -> None:
    names = [str(number) for number in range(500)]

    async def watch_creations() -> list[str]:
        same = await AsyncSandbox.connect(sbx.sandbox_id)
        events: asyncio.Queue[FilesystemEvent] = asyncio.Queue()
        watch = await same.files.watch_dir(folder, events.put_nowait, timeout=0)
        await same.commands.run(f"mkdir {' '.join(names)}", cwd=folder, timeout=0)
        seen = [(await asyncio.wait_for(events.get(), PATIENCE_SECONDS)).name for _ in names]
        await watch.stop()
        return seen

    assert asyncio.run(watch_creations()) == names
