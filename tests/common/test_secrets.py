import pytest

from stepwatch.common.secrets import url_without_credentials, without_credentials, without_literals


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("at sftp://me:hunter2@host/x: gone", "at sftp://me@host/x: gone"),
        ("ftp://me:p@ss/w:rd@host:21/x", "ftp://me@host:21/x"),
        ("ftp://me:1234@host/x", "ftp://me@host/x"),
        ("https://token@host/x", "https://host/x"),
        ("'https://host/x?sig=abc&y=1' failed", "'https://host/x' failed"),
        ("zip://a::s3://key:secret@bucket/b", "zip://a::s3://key@bucket/b"),
        ("abfs://container@account.dfs/x", None),
        ("http://host:8080/models/a@main", None),
        ("s3://bucket/rank?.json and me@host: no", None),
    ],
)
def test_a_url_keeps_all_but_its_credentials(given, shown):
    assert without_credentials(given) == (shown or given)


def test_a_password_may_hold_spaces():
    assert url_without_credentials("ftp://me:two words@host/a b") == "ftp://me@host/a b"


@pytest.mark.parametrize(
    ("source", "masked"),
    [
        ("login(token='hf_1', user=\"me\")  # or hf_2", 'login(token="...", user="...")  '),
        (r"""f(b'it\'s # here', f"{x}")""", 'f(b"...", f"...")'),
        ('post("""key\nsecret""", 3)\nnext', 'post("..."\n, 3)\nnext'),
        ("# it's\nx = 1", "\nx = 1"),
        ("cut('secret\ny", 'cut("..."\ny'),
    ],
)
def test_source_keeps_its_lines_and_loses_its_strings(source, masked):
    assert without_literals(source) == masked
