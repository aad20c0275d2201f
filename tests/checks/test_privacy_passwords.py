"""A password goes whole, whatever syntax holds it, and what stands around it stays."""

import pytest

from dd_harness.checks.privacy import screen
from dd_harness.domain.profile import Policy

REDACT = Policy.model_validate("redact")
GONE = "[api_key removed]"
URLS = [
    "postgres://app:«»@db/main",
    "Use mysql+pymysql://app@server:«»@db.example.org:3306/main?ssl=1, please.",
    "redis://:«»@[::1]:6379/0",
    "DATABASE_URL='mongodb://app:«»@a:27017,b:27017/main'",
    "app:«»@tcp(db:3306)/main",
    "jdbc:oracle:thin:app/«»@//db:1521/main",
]
SETTINGS = [
    "Pwd=«»;",
    "Driver={ODBC Driver 18};Server=db;UID=app;PWD=«»;Encrypt=yes",
    "Connect with Server=db;User Id=app;Password=«» and tell me.",
    '<add connectionString="Data Source=db;Password=«»" />',
    "jdbc:sqlserver://db:1433;user=app;password=«»;encrypt=true",
    "jdbc:postgresql://db:5432/main?user=app&password=«»&ssl=true",
    "host=db password=«» dbname=main",
    "host=db password = '«»' dbname=main",
    "cache:6380,password=«»,ssl=True",
    "DB_USER=app\r\nDB_PASS=«»\r\nDB_NAME=main",
    'export MYSQL_PWD="«»"',
    "PGPASSWORD=«» psql main",
    "spring.datasource.password=«»\n",
    "  POSTGRES_PASSWORD: «»\n",
    "db:5432:main:app:«»",
    "<password>«»</password>",
    "mysql -u app -p«» main",
    "sqlcmd -U sa -P «» -d main",
    "redis-cli -h db -a «» ping",
    "sshpass -p '«»' ssh db",
    "machine db login app password «»",
]
PASSWORDS = [
    "P@ssw0rd77",
    "Tr0ub4dor99",
    "hunter",
    "x7",
    "a/b#c?d:e",
    "$3c[r]et!",
    "p%40s%20s",
    "ü&<9",
]


@pytest.mark.parametrize("shape", URLS + SETTINGS)
def test_any_password_goes_from_any_shape(shape):
    for password in PASSWORDS:
        screened = screen(REDACT, shape.replace("«»", password))
        assert (screened.value, screened.counts) == (shape.replace("«»", GONE), {"api_key": 1})


@pytest.mark.parametrize(
    "marked",
    [
        "UID=app;PWD={«a;b}}c d»};Server=db",
        'Server=db;Password="«a;b""c»";Pooling=true',
        "Server=db;Password=«open sesame now»;Pooling=true",
        "Server=db;Password=«open sesame now»",
        "Server=db; Password = «sesame»; Pooling=true",
        r"host=db password='«it\'s a secret»' port=5432",
        "DB_PASSWORD=«open sesame» # the main one",
        "DB_PASSWORD=«a;b'c.»",
        "SECRET_KEY=«django-insecure-a1b2c3d4$e5#f6(g7»",
        'password: "«open sesame»"',
        r'log: {"dsn": "Server=db;Pwd=\"«a b»\";"}',
        "https://app:«s3cret»@registry.example.org/@scope/name",
        "postgres://app:«P@ss/w@rd»@db/main",
        "postgres://app:«P@ss.word/77»@db/main?application_name=a@b",
        "amqp://guest:«12345/abcXY»@mq/v",
        "mysql://root:«2024?Secret»@db/x",
        "Server=a;Pwd=«Tr0u,b=4dor99»;Uid=x",
        "Pwd=«Tr0u&b=4dor99»;",
        "Pwd=«/Tr0ub4dor99»;",
        "Pwd=«yourmom»;",
        "curl -s -u app:«s3cret» https://example.org",
    ],
)
def test_the_syntax_says_where_a_password_ends(marked):
    before, _, rest = marked.partition("«")
    password, _, after = rest.partition("»")
    assert screen(REDACT, before + password + after).value == before + GONE + after


@pytest.mark.parametrize(
    "text",
    [
        "PWD=/home/app/work",
        "PWD=/home/app; ls",
        "postgres://db:5432/main?user=app@server",
        "docker://registry:5000/app@sha256:0a",
        "Pwd=YourPassword;",
        "https://example.org:8443/@ada/posts",
        "postgres://app:${DB_PASSWORD}@db/main",
        "Server=db;Pwd=;Pooling=true",
        "Password=<your password>;Server=db",
        "password=os.environ['DB']",
        "password: required",
        "bypass=proxy01, pass=2, compass: north-east",
        'A schema: {"password": {"type": "string"}}',
    ],
)
def test_what_only_stands_for_a_password_stays(text):
    assert screen(REDACT, text).value is text


def test_a_password_is_known_by_the_name_beside_it():
    value = [{"name": "DB_PASSWORD", "value": "sesame"}, {"pwd": "sesame"}, {"pwd": "/home/app"}]
    assert screen(REDACT, value).value == [value[0] | {"value": GONE}, {"pwd": GONE}, value[2]]
