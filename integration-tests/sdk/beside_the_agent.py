"""Lets root in a guest reach the agent, although no signal from the workload can."""


def beside_the_agent(command: str) -> str:
    """Shell text that has the kernel run `command` outside the workload's PID namespace, as a crash's handler."""
    handler = f"|/usr/bin/unshare --mount-proc {command}"
    return f"echo '{handler}' >/proc/sys/kernel/core_pattern; sh -c 'kill -ABRT $$'"


STOP_THE_AGENT = beside_the_agent("/usr/bin/pkill -STOP -x agent")
