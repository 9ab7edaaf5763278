"""The example of the page on GPUs, which tests/docs runs on the processor, runs on a card too."""

import pytest

from tests.helpers.manual_examples import follow, runnable


@pytest.mark.gpu
@pytest.mark.usefixtures("real_card")
def test_the_example_runs_on_a_card(request, tmp_path):
    # Asked for only now, so that no demo is made where there is no GPU.
    (tmp_path / "demo").symlink_to(request.getfixturevalue("demo_folder"))
    insist = {'"demo/lake"': '"demo/lake", cache=False', "spectrum()": 'spectrum(device="gpu")'}
    follow(runnable("docs/gpu.md"), tmp_path, instead=insist)
