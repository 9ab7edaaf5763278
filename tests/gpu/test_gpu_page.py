"""The example in docs/gpu.md, which tests/docs runs on the CPU, also runs on a real GPU."""

import pytest

from tests.helpers.manual_examples import follow, runnable


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
def test_the_example_runs_on_a_gpu(request, tmp_path):
    # Asked for only now, so that no demo is made where there is no GPU.
    (tmp_path / "demo").symlink_to(request.getfixturevalue("demo_folder"))
    force_gpu = {'"demo/lake"': '"demo/lake", cache=False', "spectrum()": 'spectrum(device="gpu")'}
    follow(runnable("docs/gpu.md"), tmp_path, instead=force_gpu)
