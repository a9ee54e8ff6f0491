"""The options of `fedsim predict`."""

from pathlib import Path

import numpy as np
import pandas as pd

from tests.cli.using.support import TABLE, table


def cells(text):
    return table(text, dtype=str, keep_default_na=False)


def test_identifiers_stay_as_they_are_written(command, train, patients):
    train(TABLE)
    # The first hundred look like plain numbers, and so does all of the column "long".
    ids = [*map(str, range(120)), "007", "1.10", "1e3", "NA", "", "=1+1", "a,b", "-5"]
    new = pd.DataFrame({"MRN": ids, "long": "12345678901234567890", "age": "61.50", "ward": "East"})
    new.to_csv("new.csv", index=False)
    found = cells(command("predict run new.csv --id mrn --id long --id age"))
    assert found["mrn"].tolist() == [*ids[:-3], "'=1+1", "a,b", "-5"]
    assert found[["long", "age"]].equals(new[["long", "age"]])
    assert found.iloc[:, 3:].equals(cells(command("predict run new.csv")))
    assert "Did you mean 'MRN'" in command("predict run new.csv --id MRNs", 2)

    new.assign(MRN=2**60 + np.arange(128), prediction=1).to_parquet("new.parquet")
    assert cells(command("predict run new.parquet --id MRN"))["MRN"][1] == str(2**60 + 1)
    assert "its own column" in command("predict run new.parquet --id prediction", 2)
    Path("bare.csv").write_text("a,007,East\nb,8,West\n")
    assert cells(command("predict run bare.csv --id age"))["age"].tolist() == ["007", "8"]


def test_an_array_of_identifiers(command, train):
    x = np.random.default_rng(0).normal(size=(130, 2))
    np.savez(
        "a.npz",
        x=x,
        y=x[:, 0] > 0,
        case=[f"{at:04}" for at in range(130)],
        few=[1],
        raw=[b"\xe9"] * 130,
    )
    train({"source": "a.npz", "clients": 2})
    assert cells(command("predict run a.npz --id case"))["case"][129] == "0129"
    assert "one value for each row" in command("predict run a.npz --id few", 2)
    assert "not UTF-8" in command("predict run a.npz --id raw", 2)


def test_a_threshold(command, train, patients):
    train(TABLE)
    usual, found = (table(command(f"predict run new.csv {o}")) for o in ("", "--threshold 0.3"))
    assert (found["prediction"] == "yes").equals(usual["probability/yes"] > 0.3)
    assert not found["prediction"].equals(usual["prediction"])
    for wrong in "0", "1", "nan":
        assert "between 0 and 1" in command(f"predict run new.csv --threshold {wrong}", 2)
    assert "only to an encoder-decoder" in command("predict run new.csv --max-tokens 3", 2)
