"""Published scores stand only beside the same model and method."""

from types import SimpleNamespace

import pytest

from reporting import published
from reporting.published import DENSENET, DISTILBERT, MAIN, RESNET


def shown(dataset, model, encoder, **more):
    """By the paper's name for the method."""
    shared = {"dataset": dataset, "model": model, "encoder": encoder, "fraction": 1, "shift": None}
    names = {key: name for name, key in MAIN.items()}
    comparison = SimpleNamespace(
        shared=shared | more,
        data={"origin": "official", "own_scoring": True},
        find=lambda *key: names.get(key),
    )
    return published.scores_for(comparison)


def test_scores_of_other_models_and_methods_are_left_out():
    assert shown("camelyon17", "densenet121", DENSENET) == {}
    assert shown("civilcomments", "bert", DISTILBERT) == {"ERM": "56.0 (Yao et al.)"}
    fmow = shown("fmow", "densenet121", DENSENET)
    assert "GroupDRO" not in fmow and fmow["LISA, any domain"] == "35.5 (Yao et al.)"
    assert shown("waterbirds", "resnet50", RESNET)["GroupDRO"] == "90.6 (Yao et al.)"


@pytest.mark.parametrize("change", [{"image_size": 64}, {"pooling": "mean"}, {"fraction": 0.5}])
def test_a_changed_setting_has_no_published_score(change):
    assert shown("rxrx1", "resnet50", RESNET, image_size=256)
    assert shown("rxrx1", "resnet50", RESNET, **change) == {}
