import pytest

from fewbits.conv import _analysis, _calls


@pytest.fixture(params=["gathered", "unfolded"])
def patches(request, monkeypatch):
    """Also takes the CPU down the path of a device whose kernels do not gather."""
    if request.param == "unfolded":
        monkeypatch.setattr(_analysis, "kernels_gather", lambda *_: False)
        monkeypatch.setattr(_calls, "_prepared", {})
    return request.param
