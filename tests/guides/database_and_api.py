import os

import trustme
from listeners import Handler, WebServer, postgres_server, without_proxies
from scripted import call


def total(messages):
    """Does as the question says, if it has been told of both hosts and of the secret."""
    database, api = os.environ["DB"], os.environ["API"]
    assert all(word in messages[0]["content"] for word in (database, api, "API_TOKEN"))
    assert "the-real-key" not in str(messages)
    code = f"""
import json, os, psycopg, urllib.request
request = urllib.request.Request("https://{api}/rates", headers={{"Authorization": "Bearer " + os.environ["API_TOKEN"]}})
rates = json.load(urllib.request.urlopen(request))
orders = psycopg.connect("postgresql://analyst@{database}/postgres").execute("select * from orders")
print(sum(amount * rates[currency] for amount, currency in orders))"""
    return call("python", code=code)


SCRIPT = [total, lambda messages: f"The orders come to {messages[-1]['content'].strip()} dollars."]


class Rates(Handler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == "Bearer the-real-key"
        self.reply(b'{"EUR": 1.25}') if is_known else self.reply(b"", 401)


def prepare(request):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("authority.pem")
    with (
        without_proxies() as patch,
        postgres_server() as port,
        WebServer(authority.issue_cert("localhost")) as api,
    ):
        import psycopg

        with psycopg.connect(f"postgresql://analyst@127.0.0.1:{port}/postgres") as database:
            database.execute("create table orders as values (100, 'EUR'), (200, 'EUR')")
        api.RequestHandlerClass = Rates
        patch.setenv("SSL_CERT_FILE", os.path.abspath("authority.pem"))
        patch.setenv("DB", f"localhost:{port}")
        patch.setenv("API", f"localhost:{api.port}")
        patch.setenv("API_TOKEN", "the-real-key")
        patch.setenv("DOCKER_HOST", f"unix://{os.path.abspath('no-engine')}")  # its image lacks psycopg
        yield
