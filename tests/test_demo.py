from importlib.resources import files

import pytest

from captum_amortized.demo.__main__ import NEW_SENTENCES, main


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_the_demo_prints_and_writes_its_page(cue_model, tmp_path, capsys):
    folder = tmp_path / "<model>"
    for part in cue_model:
        part.save_pretrained(folder)
    main(["--model", str(folder), "--output", str(tmp_path / "page.html"), "--max-queries", "400"])
    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "comprehensiveness" in printed
    assert "\x1b" not in printed
    assert page.count('class="captum-amortized') == len(NEW_SENTENCES)
    assert "&lt;model&gt;" in page


def test_a_missing_output_folder_is_refused_before_the_fit(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--output", str(tmp_path / "missing" / "page.html")])
    assert "there is no folder" in capsys.readouterr().err


def test_the_corpus_is_varied_and_lacks_the_sentences_shown():
    texts = (files("captum_amortized.demo") / "reviews.txt").read_text("utf-8").splitlines()
    assert len(set(texts)) == len(texts) == 620
    assert not set(texts) & set(NEW_SENTENCES)
