"""A guest's egress works on every VMM. The policy is the subject of test_egress.py, which the lab cannot run."""

import pytest
from e2b import CommandExitException, Sandbox


@pytest.mark.usefixtures("registry")
def test_a_guest_reaches_an_opened_service_until_it_may_not(sbx: Sandbox) -> None:
    ask = "curl -sS registry.internal:5000/v2/"
    assert sbx.commands.run(ask, timeout=0).stdout == "{}"
    sbx.update_network({"allow_internet_access": False})
    with pytest.raises(CommandExitException, match="resolve host"):
        sbx.commands.run(ask, timeout=0)
