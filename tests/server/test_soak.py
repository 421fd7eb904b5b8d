"""Mixed requests from clients that misbehave. NYBBLE_SOAK_REQUESTS=20000 is a long run, and -s shows the counts."""

import json
import os
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from support.servers import FAIL, NAME, TOOL, WAIT, WEATHER, Server, bodies, call, eventually, finish

COUNT = int(os.environ.get("NYBBLE_SOAK_REQUESTS", 400))
CLIENTS, PLACES = 24, 16
CHAT, COMPLETIONS, RESPONSES, MESSAGES = PATHS = list(bodies(""))


def text_of(path, reply, stream):
    if not stream:
        whole = reply.json()
        if path in (CHAT, COMPLETIONS):
            return whole["choices"][0]["text"] if path == COMPLETIONS else whole["choices"][0]["message"]["content"]
        return (whole["output"][0] if path == RESPONSES else whole)["content"][0]["text"]
    pick = {
        CHAT: lambda event: event["choices"][0]["delta"].get("content", ""),
        COMPLETIONS: lambda event: event["choices"][0]["text"],
        RESPONSES: lambda event: event.get("delta", ""),
        MESSAGES: lambda event: event.get("delta", {}).get("text", ""),
    }[path]
    return "".join(map(pick, reply.events()))


def one_request(server, outcomes, number):
    """Adds the outcome of each try. Each reply is its own, so a mix-up between requests would show."""
    rng = random.Random(number)
    kind = rng.choice(
        ["plain", "plain", "tools", "schema", "slow", "leaves", "leaves early", "half a body", "bad", "fails"]
    )
    path, stream, words = rng.choice(PATHS), rng.random() < 0.6, f"Reply {number}."
    fields = {"stream": stream, "cache_salt": str(rng.choice([0, number]))}
    if kind in ("leaves", "leaves early", "half a body"):
        body = json.dumps(bodies(WAIT, model=NAME, **fields)[path]).encode()
        connection = server.send(path, body[:20] if kind == "half a body" else body, content_length=str(len(body)))
        time.sleep(rng.random() / 20 if kind == "leaves" else 0)
        if rng.random() < 0.5:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(8, "little"))  # a reset
        connection.close()
        outcomes.append((kind, "left"))
        return

    script = {"fails": f"a{FAIL}", "tools": f"{words}{call(city='Oslo')}"}.get(kind, words)
    if kind == "tools":
        path, fields = CHAT, fields | {"tools": [TOOL], "parallel_tool_calls": rng.random() < 0.5}
    elif kind == "schema":
        path, script = CHAT, (words := json.dumps({"city": words}))
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": WEATHER | {"title": words}}}
    body = bodies(script, **fields)[path]
    body = rng.choice([b"{", b"[" * 5000, body | {"top_p": 7}]) if kind == "bad" else body
    while True:
        connection = server.send(path, body)
        time.sleep(0.2 if kind == "slow" else 0)
        outcomes.append((kind, (reply := finish(connection)).status))
        if reply.status != 429:
            break
        time.sleep(0.1)
    if kind == "fails":
        assert "NaN" in reply.text
    elif kind == "bad":
        assert reply.status == 400
    else:
        assert (reply.status, text_of(path, reply, stream)) == (200, words)


def test_nothing_leaks_or_sticks(tmp_path, checkpoint):
    with Server(tmp_path, checkpoint, "--max-requests", PLACES, "--cache-memory", "1MiB") as server:
        outcomes, states = [], []
        for quarter in range(4):
            crowd = server.send(CHAT, bodies(WAIT, n=PLACES)[CHAT])
            server.wait_for_load(PLACES)
            with ThreadPoolExecutor(CLIENTS) as clients, closing(crowd):
                done = len(outcomes)
                results = clients.map(partial(one_request, server, outcomes), range(quarter, COUNT, 4))
                eventually(lambda done=done: ("plain", 429) in outcomes[done:])
            list(results)
            server.wait_for_load(0)
            eventually(lambda: (now := server.census())["engine"]["held"] == now["http"]["held"] == {})
            states.append(server.census() | {"open_fds": server.metric("http_process_open_fds")})
        print(*sorted(Counter(outcomes).items(), key=str), *states, sep="\n")
    first, *_, last = states
    assert {429, 400, 200, "left"} <= {outcome for _, outcome in outcomes}
    assert all(state["idle"] and state["tasks"] <= 3 for state in states)
    assert last["open_fds"] <= first["open_fds"] + 8  # pipes to the template's workers, which start on demand
    for process in ("engine", "http"):
        assert last[process]["objects"] < first[process]["objects"] + 250
        assert last[process]["resident"] < first[process]["resident"] + (16 << 20)
