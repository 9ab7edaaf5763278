"""The page on baselines runs as printed, and lists the real defaults."""

import re

import matplotlib.pyplot as plt
import msgspec
import test_docs

from camels_lake.learn.baselines.settings import MODELS

PAGE = "docs/learning.md"


def test_the_examples_run(large_boxes, tmp_path, monkeypatch):
    (tmp_path / "lake").symlink_to(large_boxes)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    names = {}
    exec("\n".join(test_docs.examples(PAGE, "python")), names)
    plt.close("all")
    assert names["draws"].notnull().all()
    test_docs.test_shell_examples_use_options_that_exist(PAGE)
    test_docs.test_links_lead_to_a_page_and_a_heading(PAGE)


def test_the_table_of_settings_has_the_defaults():
    table = re.search(r"^\| Setting .*?\n\n", (test_docs.ROOT / PAGE).read_text(), re.S | re.M)
    head, _, *rows = (line.split("|")[1:-1] for line in table[0].strip().splitlines())
    forms = {name: form for models in MODELS.values() for name, form in models.items()}
    for column, model in enumerate(head[2:], 2):
        defaults = msgspec.structs.asdict(forms[model.strip()]())
        for row in rows:
            listed = [float(text) for text in row[column].split(",") if text.strip()]
            words = re.findall(r"\w+", row[0])
            assert listed == [defaults[word] for word in words if word in defaults]
