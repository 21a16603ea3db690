import pytest


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return request.param
