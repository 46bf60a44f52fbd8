"""Recipes as people type them: the clean file's result, or an error with line, cause and fix."""

import pytest

from sparselayers.core.errors import RecipeError
from sparselayers.recipe import Structure

CLEAN = """\
# café
prune:
  - targets: ["fc1"]
    sparsity: 0.9
    method: magnitude
    schedule: {type: cubic, end: 2000}
train:
  lr: 0.001
  augment: true
"""


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("0.9", "9e-1"),
        ("0.9", ".9"),
        ("0.001", "\u00a00.001"),
        ("0.9", '"0.9"'),
        ("0.9", "90%"),
        ("0.9", "90 %"),
        ("0.9", "!!float 0.9"),
        ("0.9", "0.9\t# most"),
        (": 0.9", ":\t0.9"),
        ("0.001", "1e-3"),
        ("0.001", "1E-03"),
        ("2000", "2e3"),
        ("2000", "2_000"),
        ("2000", "02000"),
        ("true", "Yes"),
        ('["fc1"]', "fc1"),
        ('["fc1"]', "[fc1,]"),
        ("magnitude", "Magnitude"),
        ("magnitude", "ｍａｇｎｉｔｕｄｅ"),
        ("magnitude", "magnitude\n    ignore:"),
        ("magnitude", "magnitude\n    regrow: none"),
        ("  - targets", "    targets"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", " \t\n\t\n"),
        ("# café", "---"),
        ("true\n", "true\n---\n"),
    ],
)
def test_spellings_give_the_clean_result(load, clean, typed):
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_give_the_clean_result(load, encoding):
    assert load(CLEAN.encode(encoding)) == load(CLEAN)


@pytest.mark.parametrize(
    ("typed", "structure"),
    [
        ("2:4", Structure("n:m", 2, 4)),
        ("'2 : 4'", Structure("n:m", 2, 4)),
        ("4X1", Structure("block", 4, 1)),
        ("4 × 2", Structure("block", 4, 2)),
        ("Unstructured", Structure()),
    ],
)
def test_structures(load, typed, structure):
    assert load(f"structure: {typed}\nsparsity: 0.5").prune[0].structure == structure


def test_percentages_are_exact(load):
    assert load("sparsity: 99.9%").prune[0].sparsity == 0.999


def test_numeric_module_names_keep_their_spelling(load):
    (rule,) = load("targets: [0, 2, 1.10, 01]\nsparsity: 0.5").prune
    assert rule.targets == ("0", "2", "1.10", "01")


def test_train_holds_plain_values(load):
    train = load("train: {lr: 1e-3, n: 3, id: '7', at: 12:30, on: 2024-01-02, x: ~}").train
    assert train == {"lr": 0.001, "n": 3, "id": "7", "at": "12:30", "on": "2024-01-02", "x": None}
    assert (type(train["lr"]), type(train["n"])) == (float, int)


def test_anchors_and_merges(load):
    merged = load(
        "prune:\n"
        "  - &first {targets: a, sparsity: 0.5, method: random}\n"
        "  - &second {sparsity: 0.7}\n"
        "  - {targets: b, <<: [*second, *first]}\n"
    )
    assert merged.prune[2] == load("{targets: b, sparsity: 0.7, method: random}").prune[0]


@pytest.mark.parametrize(
    ("clean", "typed", "line", "message"),
    [
        ("0.9", "90", 4, "Write 0.9 or 90%"),
        ("0.9", "0,9", 4, "Write 0.9"),
        ("0.9", "", 4, "sparsity: is missing"),
        ("0.9", "0.9\n    sparsity: 0.5", 5, "already given on line 4"),
        ("    sparsity", "    \u00a0sparsity", 4, r"unknown key '.xa0sparsity'"),
        ("sparsity", "sparsty", 4, "unknown key 'sparsty'. Did you mean 'sparsity'"),
        ("sparsity: ", "sparsity:", 4, "colon and a space"),
        ("sparsity: ", "sparsity = ", 4, "colon and a space"),
        ("    sparsity", "\tsparsity", 4, "Indent with spaces"),
        ("    method", "  \tmethod", 5, "Indent with spaces"),
        ("    method", "   method", 5, "Line up"),
        ('["fc1"]', "*.ffn.*", 3, "Quote a glob"),
        ('["fc1"]', "[a, *proj]", 3, r'quote it: "\*proj"'),
        ('["fc1"]', "*", 3, "Quote a glob"),
        ('["fc1"]', "", 3, "targets: is empty"),
        ('["fc1"]', "fc1, fc2", 3, r"Write a list: \['fc1', 'fc2'\]"),
        ("magnitude", "“magnitude”", 5, "Did you mean 'magnitude'"),
        ('["fc1"]', '"re:fc\\d"', 3, "single quotes"),
        ('["fc1"]', "[re: fc.*]", 3, "no space"),
        ('["fc1"]', "\n      - a\n      - re:(", 5, "not a valid regular expression"),
        ('["fc1"]', '["fc1"', 3, r"Close each \["),
        ('["fc1"]', '["fc1]', 3, "Close the quote"),
        ("magnitude", "", 5, "method: has no value"),
        ("2000", "2000, every: ", 6, "schedule.every: has no value"),
        ("magnitude", "magnitud", 5, "Did you mean 'magnitude'"),
        ("magnitude", "magnitude\n    start: 3", 6, "belongs under `schedule:`"),
        ("train", "ignore: a\ntrain", 7, "belongs under `prune:`"),
        ("magnitude", "magnitude\n    structure: 2:4", 4, "contradicts"),
        ("magnitude", "!!python/name:os.getcwd", 5, "data only"),
        ("magnitude", "mag\x07", 5, r"U\+0007"),
        ("2000", "2.000", 6, "as in 2000"),
        ("2000", "2,000", 6, "no comma in a number"),
        ("2000", "2k", 6, "without a unit"),
        ("2000", "2000, initial: 0,5", 6, "no comma in a number"),
        ("end: ", "end:", 6, "space after the colon"),
        ("train", "---\ntrain", 8, "second document"),
        ("train", "trian", 7, "Did you mean 'train'"),
        ("# café", "```yaml", 1, "not valid YAML.*'`'"),
        ("# café", "future: 1\nversion: 3", 2, "Upgrade sparselayers"),
        (CLEAN, "# nothing", 1, "empty"),
        (CLEAN, "- sparsity: 0.9", 1, "under `prune:`"),
        (CLEAN, "prune:\n  sparsity: 0.9\n  method: best", 3, "Choose from"),
        (CLEAN, "model:\n  - Linear: {in_features: 2}", 2, "`type` key"),
    ],
)
def test_mistakes_name_their_line_and_fix(load, clean, typed, line, message):
    with pytest.raises(RecipeError, match=f"^recipe.yaml:{line}: .*{message}"):
        load(CLEAN.replace(clean, typed))


def test_a_value_in_another_encoding_is_an_error(load):
    with pytest.raises(RecipeError, match=r"recipe.yaml:2: .*Save the file as UTF-8"):
        load("train:\n  name: café".encode("cp1252"))


def alias_bomb(first, template):
    lines = [f"  a{n}: &a{n} " + template.format(f"*a{n - 1}") for n in range(1, 40)]
    return "\n".join(["train:", f"  a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("#" * (256 * 1024 + 1), "256 KiB", id="size"),
        pytest.param("train: " + "[" * 100_000, "32 levels", id="nesting"),
        pytest.param(alias_bomb("1", "[{0}]"), "32 levels", id="nesting by aliases"),
        pytest.param(alias_bomb("1", "[{0}, {0}, {0}]"), "50,000 values", id="aliases"),
        pytest.param(alias_bomb("{x: 1}", "{{<<: [{0}, {0}, {0}]}}"), "50,000", id="merges"),
        pytest.param(
            f"train: {{a: &a {'x' * 100_000}, b: [{'*a, ' * 99}]}}", "50,000", id="long text"
        ),
        pytest.param("train: &a {again: *a}", "no complete &a", id="cycle"),
    ],
)
def test_limits(load, text, message):
    with pytest.raises(RecipeError, match=message):
        load(text)


def test_an_alias_means_the_last_finished_anchor_of_its_name(load):
    train = load("train: {a: &x 1, b: &x [*x, &x 2], c: *x}").train
    assert train == {"a": 1, "b": [1, 2], "c": [1, 2]}


def test_errors_about_an_alias_name_its_own_line(load):
    assert load("train: {a: &a 0.5}\nprune:\n  - *a").prune[0].location == "recipe.yaml:3"
    with pytest.raises(RecipeError, match=r"^recipe.yaml:32: .*32 levels"):
        load(alias_bomb("1", "[{0}]"))


def test_a_missing_space_after_the_first_key_is_blamed_on_its_line(load):
    with pytest.raises(RecipeError, match=r"^recipe.yaml:1: .*colon and a space"):
        load("version:1\nprune: 0.9")
