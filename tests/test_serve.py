"""`judge-generate serve` in a process of its own, through the real OpenAI client."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import pytest
from manual import samples
from tiny import character_tokenizer, greedy, judged, random_judge, tiny_pair

from judge_generate.cli.main import main

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.xdist_group("serve")

WINDOW = 4


class Server:
    def __init__(self, folder):
        self.pair, self.tokenizer = tiny_pair(), character_tokenizer()
        self.tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
        self.judge = random_judge(*self.pair)
        for name, saved in [*zip(("target", "draft"), self.pair, strict=True), ("judge", self.judge)]:
            saved.save_pretrained(folder / name)
        self.tokenizer.save_pretrained(folder / "target")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.name, self.url = str(folder / "target"), f"http://127.0.0.1:{self.port}"
        self.arguments = ["serve", "--model", self.name, "--draft", str(folder / "draft"), "--port", str(self.port)]
        self.arguments += ["--judge", str(folder / "judge"), "--num-assistant-tokens", str(WINDOW)]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=60)

    def ask(self, prompt, **options):
        options = {"max_tokens": 24, "temperature": 0} | options
        messages = [{"role": "user", "content": prompt}]
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def text(self, prompt, stream=False, **options):
        reply = self.ask(prompt, stream=stream, **options)
        return (
            "".join(each.choices[0].delta.content or "" for each in reply)
            if stream
            else reply.choices[0].message.content
        )

    def in_a_script(self, prompt):
        ids = self.tokenizer.encode(prompt)
        call = dict(max_new_tokens=24, num_assistant_tokens=WINDOW, tokenizer=self.tokenizer)
        output = judged(*self.pair, ids, self.judge, **call)
        return self.tokenizer.decode(output.sequences[0, len(ids) :], skip_special_tokens=True), output.judge_stats

    def statistics(self):
        with urlopen(f"{self.url}/judge/stats", timeout=60) as reply:
            return json.load(reply)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("serve"))
    with subprocess.Popen([sys.executable, "-m", "judge_generate.cli", *server.arguments]) as process:
        try:
            while process.poll() is None:
                with suppress(URLError):
                    server.statistics()
                    break
                time.sleep(0.2)
            assert process.poll() is None
            yield server
        finally:
            process.terminate()


def test_it_answers_as_a_script_does_with_usage_and_statistics(server):
    text, stats = server.in_a_script("hello")
    before, reply, after = server.statistics(), server.ask("hello"), server.statistics()
    assert stats.judged and reply.choices[0].message.content == text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 24)
    for name in ("rounds", "judged", "accepted", "new_tokens"):
        assert after[name] - before[name] == getattr(stats, name)

    *chunks, last = server.ask("hello", stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text
    assert last.usage.completion_tokens == 24


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer(server, stream):
    text, _ = server.in_a_script("hello")
    stop = text[9:12]
    assert server.text("hello", stream, stop=[stop]) == text[: text.index(stop) + len(stop)]


def test_the_manuals_client_runs(server, capsys):
    [sample] = [each for each in samples("docs/serving.md") if "OpenAI" in each]
    exec(sample.replace(":8000", f":{server.port}"), {"TARGET": server.name})
    assert "completion_tokens=32" in capsys.readouterr().out


def test_a_seed_repeats_a_sampled_answer(server):
    sampling = {"temperature": 1, "extra_body": {"generation_config": '{"do_sample": true}'}}
    first, again, other = (server.text("hello", seed=seed, **sampling) for seed in (1, 1, 2))
    assert first == again != other


def test_a_request_can_ask_for_lossless_text(server):
    ids = server.tokenizer.encode("hello")
    lossless = server.tokenizer.decode(greedy(server.pair[0], ids, 29)[5:], skip_special_tokens=True)
    found = server.text("hello", extra_body={"generation_config": '{"judge_threshold": 0}'})
    assert found == lossless != server.in_a_script("hello")[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"judge_threshold": 0.9}, "only lower"),
        ({"judge_threshold": "high"}, "only lower"),
        ({"judge": "another/judge"}, "server sets `judge`"),
        ({"num_assistant_tokens": 9}, "server sets"),
        ({"num_beams": 2}, "not supported"),
        ({"custom_generate": "a/repository"}, "not supported"),
    ],
)
def test_a_request_cannot_change_the_judge_or_go_around_it(server, settings, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.ask("hello", extra_body={"generation_config": json.dumps(settings)})


def test_clients_at_once_get_their_own_text_though_others_leave_or_send_nonsense(server):
    def leave():
        with server.ask("hello", stream=True, max_tokens=1500) as stream:
            next(stream), next(stream)

    def send(body):
        request = Request(f"{server.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        with pytest.raises(HTTPError):
            urlopen(request, timeout=60)

    prompts, before = [f"question{number}" for number in range(8)], server.statistics()
    with ThreadPoolExecutor(6) as pool:
        others = [pool.submit(leave), pool.submit(send, b"{not json"), pool.submit(send, b'{"messages": 3}')]
        texts = list(pool.map(server.text, prompts, [True, False] * 4))
    assert [each.result() for each in others] == [None] * 3
    assert texts == [server.in_a_script(each)[0] for each in prompts]
    assert server.statistics()["requests"] - before["requests"] == len(prompts)  # the one that left never ended


def test_a_port_in_use_is_refused_before_the_models_load(server, capsys):
    with pytest.raises(SystemExit):
        main(server.arguments)
    assert f"Cannot listen on 127.0.0.1:{server.port}" in capsys.readouterr().err
