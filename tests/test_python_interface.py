"""train.study and predict.predict."""

import numpy as np
import pytest
from helpers import people, run, save_npz, scores

import predict
import train
from common.errors import Refusal
from common.options import Training


def test_a_dataframe_gives_what_its_file_gives():
    frame = people()
    frame.to_csv("data.csv", index=False)
    (record,) = run(
        "--dataset data.csv --label left --domain city --method lisa --steps 50", "files"
    )
    runs = train.study(frame, label="left", domain="city", method="lisa", steps=50, device="cpu")
    assert runs.test_worst.tolist() == [scores(record)["test_worst"]]
    found = predict.predict(runs.run[0], frame.drop(columns="left"), device="cpu")
    assert found.equals(predict.predict(f"files/{record['run']}.json", "data.csv", device="cpu"))
    assert (found.label == np.where(found.p_yes > 0.5, "yes", "no")).all()
    assert frame.equals(people())


def test_arrays_are_left_as_they_were_and_predict_their_score():
    arrays = save_npz()
    original, test = arrays["x"].copy(), arrays["split"] == 2
    runs = train.study(arrays, method=["erm", "mixup"], seed=range(2), steps=50, device="cpu")
    assert len(runs) == 4 and (arrays["x"] == original).all()
    for one in runs.itertuples():
        labels = predict.predict(one.run, original[test], device="cpu").label.astype(int)
        assert (labels == arrays["y"][test]).mean() == pytest.approx(one.test_average)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"lable": "left"}, "did you mean 'label'"),
        ({"label": "left", "method": "lsia"}, "did you mean 'lisa'"),
        ({"label": "left", "steps": -1}, "steps: '-1' is not a whole number"),
        ({"label": "left", "steps": [1, 2]}, "takes one value"),
        ({"label": "left", "text": "plan", "image": "city"}, "cannot be used together"),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(Refusal, match=message):
        train.study(people(), **options)


def test_a_misspelt_default_is_an_error():
    with pytest.raises(TypeError, match="batch_sise"):
        Training(batch_sise=8)
