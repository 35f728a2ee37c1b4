"""What is too large is refused at once, with the number."""

from orchestrator.suite.draft import MAX_INCLUDE_DEPTH

KERNEL = '[[kernel]]\nop = "softmax"\nsource = "k.c"\n'


def chain_of_includes(depth):
    files = {f"{n}.toml": f'include = "{n + 1}.toml"' for n in range(1, depth)}
    return files | {f"{depth}.toml": KERNEL}


def test_file_size(refusal):
    assert "has 5,000,000 bytes; the limit is 4,194,304" in refusal("#" * 5_000_000)


def test_include_depth(load, refusal):
    assert load('include = "1.toml"', chain_of_includes(MAX_INCLUDE_DEPTH))
    message = refusal('include = "1.toml"', chain_of_includes(MAX_INCLUDE_DEPTH + 1))
    assert "deeper than the limit of 32" in message


def test_includes_that_double_at_every_level_are_read_once(load):
    files = {f"{n}.toml": f'include = ["{n + 1}.toml", "./{n + 1}.toml"]' for n in range(1, 30)}
    assert len(load('include = "1.toml"', files | {"30.toml": KERNEL})) == 1


def test_nesting(refusal):
    assert "deeper than the limit of 40" in refusal(f"{KERNEL}shapes = {'[' * 5000}{']' * 5000}")


def test_expression_length_and_depth(refusal):
    assert "1,201 characters; the limit is 1,000" in refusal(f'{KERNEL}where = "{"k+" * 600}k"')
    assert "deeper than the limit of 50" in refusal(f'{KERNEL}where = "{"-" * 60}k"')


def test_an_expression_that_would_never_finish(refusal):
    assert "at most 128" in refusal(f'{KERNEL}where = "k < 9 ** 9 ** 9"')


def test_cases(refusal):
    message = refusal(f'{KERNEL}shapes = [["1..100", "1..100"]]\nseeds = 10001')
    assert "100,010,000 cases; the limit is 100,000,000" in message


def test_shapes(refusal):
    message = refusal(f'{KERNEL}shapes = [["1..100000", "1..100000"]]')
    assert "10,000,000,000 shapes; the limit is 1,000,000" in message
