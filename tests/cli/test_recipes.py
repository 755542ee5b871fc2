"""The recipes as Python calls them, with no command line."""

from pathlib import Path

import pytest

import minidnn as nn
from minidnn.recipes import runs
from minidnn.recipes.models import Settings
from minidnn.recipes.wording import Voice


def test_a_run_is_silent_and_makes_what_the_command_makes(cli, data, capsys):
    run = runs.start(nn.data.load(data), Settings(epochs=2, seed=3, balance=True), Voice())
    saved_after = []
    run.fit(save=lambda net: saved_after.append(net.epoch), verbose=False)
    assert capsys.readouterr() == ("", "")
    assert saved_after == [1]
    run.net.save("python.mdnn")
    result = cli.json("train", data, "--epochs", 2, "--seed", 3, "--balance")
    assert Path("python.mdnn").read_bytes() == Path("model.mdnn").read_bytes()
    assert run.scores().confusion.tolist() == result["confusion"]


def test_a_run_can_train_on_every_image(data):
    with pytest.warns(UserWarning, match="no image can be held out"):
        run = runs.start(str(data), Settings(), Voice(), hold_out=False)
    assert (len(run.training), run.unseen, run.scores().part) == (60, None, "training")


def test_errors_name_settings_and_not_flags(data):
    with pytest.raises(nn.ShapeError, match=r"^model='lenet' cannot .* another model or size$"):
        runs.start(str(data), Settings("lenet"), Voice())
