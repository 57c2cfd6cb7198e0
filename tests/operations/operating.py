"""What the tests of the operator's tools share."""

import html
import json
import re
from http.client import HTTPConnection

from click.testing import CliRunner
from werkzeug.test import Client

from iii_pgqueue.cli import main
from iii_pgqueue.dashboard import Dashboard, Standalone
from iii_pgqueue.db.pool import Pool
from support import III_PG, eventually

HOSTILE = "<img src=x onerror=alert(1)> [bold red]x[/] \x1b[2J\x9b\u202e"


class Cli:
    def __init__(self, url):
        self.url = url

    def __call__(self, *arguments, status=0, input=None):
        environment = {"III_DATABASE_URL": self.url}
        done = CliRunner().invoke(
            main, arguments, input, environment, catch_exceptions=False, color=True
        )
        assert done.exit_code == status, done.output
        return done.output if status == 0 else done.stdout + done.stderr

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def ids(self, *arguments):
        return [job["id"] for job in self.json(*arguments)]


def fetch(port, path, **headers):
    """The status and body; no status while nothing listens."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def add_history(db, count, queue="default", every="1 ms", ago="1 minute"):
    """Completed jobs, evenly spaced from `ago` on, each of which waited two seconds."""
    db.rows(
        """insert into iii._finished (id, run_at, enqueued_at, started_at, finished_at, priority,
                                      attempt, queue, function_id, status, payload)
           select iii._uuid7(), t - interval '2 s', t - interval '2 s', t, t, 0, 1, %s, 'old',
                  'completed', to_jsonb(n)
           from generate_series(1, %s) n,
                lateral (select now() - %s::interval + n * %s::interval) s (t)
        """,
        *(queue, count, ago, every),
    )


def serve_dashboard(project, *arguments, **env):
    """Starts `iii-pg dashboard`, and returns its port."""
    process = project.spawn([*III_PG, "dashboard", "--port", "0", *arguments], **env)
    return int(eventually(lambda: re.search(r":(\d+)/\n", process.log.read_text()))[1])


def forms(page):
    """The target and the fields of each button of a page."""
    found = re.findall(r'method="post" action="(.*?)".*?value="(\w+)"><button.*?>(.*?)<', page)
    return {label: (html.unescape(action), {"csrf": token}) for action, token, label in found}


def visitor(url, credential=None, **options):
    pool = Pool(url)
    return Client(Standalone(Dashboard(lambda: pool, **options), credential))


def press(web, page, label, **options):
    action, data = forms(web.get(page, **options).text)[label]
    return web.post(action, data=data, follow_redirects=True, **options)


def links(page):
    return {html.unescape(href) for href in re.findall(r'(?:href|src)="(.*?)"', page)}


def words(response):
    """What a page says, below its header."""
    main = response.text.partition("<main>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", main.replace("</td>", " "))).split())
