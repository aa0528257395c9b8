"""A strict stand-in for Splash's engine, written from its protocol and sharing no code with Dewar's codec.

Its model folder's `script.json` is read at the start and for each request. It writes what it is asked to `asked.jsonl`,
and exits with 76, as Splash does, when its client breaks a rule.
"""

import hashlib
import io
import json
import os
import queue
import signal
import struct
import sys
import threading
import time
from pathlib import Path

VOCABULARY, WORDS, CONTEXT, ROOT = 512, 16, 2048, 0xFFFFFFFF
HEAD = struct.Struct("<QBBQQIIIffIffffQIII16sIII")
SPAN = struct.Struct("<IIII16s")
NAMES = """id priority constraint absolute remaining most prompt_count images temperature top_p top_k presence frequency
    repetition min_p seed score_count opening flags salt budget ending_count also_ends""".split()  # noqa: SIM905
OPTIONS = {"--idle-release", "--persistent-cache", "--cache-dir", "--ane", "--verify-rows", "--relaunch-context"}

command, folder, context, memory, quota, *options = sys.argv[1:]
folder, context = Path(folder), CONTEXT if context == "auto" else int(context)
assert command == "serve-native" and int(quota) >= 0 and (memory == "auto" or int(memory))
assert len(options) % 2 == 0 and set(options[::2]) <= OPTIONS and len(set(options[::2])) == len(options[::2])
assert int(quota) or "--persistent-cache" not in options


def script():
    return json.loads((folder / "script.json").read_text())


def log(**entry):
    with (folder / "asked.jsonl").open("a") as file:
        file.write(json.dumps(entry) + "\n")


START = script()
VERSION, STOP = START.get("version", 11), START["stop"]
writing, active = threading.Lock(), {}


def send(kind, payload, cut=None):
    frame = (b"SPLH" + struct.pack("<HHQ", VERSION, kind, len(payload)) + payload)[:cut]
    with writing:
        for piece in frame[:7], frame[7:]:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()


def words(values):
    return struct.pack(f"<{len(values)}I", *values)


def require(holds, rule):
    if not holds:
        log(broken=rule)
        os._exit(76)


def fail(job, code, retryable=False):
    del active[job["id"]]
    send(0x105, struct.pack("<BBIQII", 1, retryable, 0, job["id"], len(code), 4) + code.encode() + b"oops")


def done(job, reason, count, logits=()):
    drafts = (0, 0, 0) if logits or not count else (7, 5, 2)
    head = struct.pack("<QBBIIQQQI", job["id"], reason, 0, job["prompt_count"], count, 900, 10 * count, 2000, 0)
    del active[job["id"]]
    send(0x104, head + words([*drafts, len(logits)]) + struct.pack(f"<{len(logits)}f", *logits))


def masks(job, drafts):
    """A row for what has been delivered, and one after each draft token."""
    job["query"] += 1
    parents = [ROOT, *range(len(drafts))][: len(drafts)] if VERSION == 14 else []
    send(0x103, struct.pack("<QQII", job["id"], job["query"], WORDS, len(drafts)) + words(drafts + parents))
    query, mask = job["answers"].get(timeout=5)
    rows = [int.from_bytes(mask[at : at + 4 * WORDS], "little") for at in range(0, len(mask), 4 * WORDS)]
    require(query == job["query"] and len(rows) == len(drafts) + 1 and all(rows), "mask")
    return rows


def batches(job, wanted):
    """Under masks, a wanted token that is not allowed gives way to the first allowed one of the `fallback`."""
    if not job["constraint"]:
        yield from (wanted[at : at + 3] for at in range(0, len(wanted), 3))
        return

    def pick(row):
        preferred = [wanted.pop(0)] if wanted else []
        return next(token for token in [*preferred, *job["fallback"], *range(VOCABULARY)] if row >> token & 1)

    anchor = pick(masks(job, [])[0])
    while True:
        drafts = [anchor, *wanted[:2]]
        batch, rows = [anchor], masks(job, drafts)
        for index in range(1, len(rows)):
            anchor = pick(rows[index])
            if drafts[index : index + 1] != [anchor]:
                break
            batch.append(anchor)
        yield batch


def answer(job, plan):
    if job["prompt_count"] + job["most"] > context or max(job["prompt"] + job["scored"]) >= VOCABULARY:
        return fail(job, "invalid_request")
    if "error" in plan:
        return fail(job, *plan["error"])
    send(0x101, struct.pack("<QII", job["id"], 0, plan.get("cached", 2)))
    for read in [plan.get("cached", 2), job["prompt_count"]] if job["flags"] & 2 else []:
        send(0x108, struct.pack("<QIQ", job["id"], read, 50))
    if job["scored"]:
        return done(job, 0, 0, [float(index) for index in range(len(job["scored"]))])
    count, job["fallback"] = 0, [STOP, *plan.get("fallback", [])]
    for batch in batches(job, [*plan["tokens"], STOP] * (job["most"] if job["flags"] & 1 else 1)):
        time.sleep(plan.get("pause", 0))
        if job["cancelled"] and not plan.get("deaf"):
            return done(job, 2, count)
        stops = STOP in batch and not job["flags"] & 1
        batch = batch[: batch.index(STOP) + 1 if stops else None][: job["most"] - count]
        frame = struct.pack("<QII", job["id"], count, len(batch)) + words(batch)
        if count and "fault" in plan:
            send(0x102, frame, cut={"mid-frame": 20, "mid-reply": 0, "garbage": 0}[plan["fault"]])
            if plan["fault"] != "garbage":
                os._exit(70)
            return os.write(1, b"a stray line of logging on the wrong stream\n")
        send(0x102, frame)
        count += len(batch)
        if stops and batch[-1] == STOP or count == job["most"]:
            return done(job, 0 if stops and batch[-1] == STOP else 1, count)


def image(rest, offset, tokens, height, width, digest):
    pixels = rest.read(height * width * 256 * 3)
    require(START.get("vision") and height % 2 == width % 2 == 0 and 4 * tokens == height * width <= 16384, "image")
    require(hashlib.sha256(words([height, width]) + pixels).digest()[:16] == digest, "digest")
    (folder / digest.hex()).write_bytes(pixels)
    return dict(offset=offset, tokens=tokens, shape=[16 * height, 16 * width, 3], file=digest.hex())


def accept(payload):
    job = dict(zip(NAMES, HEAD.unpack_from(payload), strict=True))
    rest = io.BytesIO(payload[HEAD.size :])
    prompt = list(struct.unpack(f"<{job['prompt_count']}I", rest.read(4 * job["prompt_count"])))
    job["spans"] = [image(rest, *span) for span in list(SPAN.iter_unpack(rest.read(SPAN.size * job["images"])))]
    job |= dict(
        prompt=prompt, scored=list(struct.unpack(f"<{job['score_count']}I", rest.read())), salt=job["salt"].hex()
    )
    sampling = [job[name] for name in NAMES[8:15]]
    require(job["id"] and job["id"] not in active and job["priority"] <= 2 and job["flags"] < 4, "head")
    require(job["remaining"] and job["absolute"] > time.time() * 1e6, "deadline")
    require(job["opening"] < job["prompt_count"] and (job["most"] == 0) == bool(job["scored"]), "counts")
    require(
        job["temperature"] >= 0 and 0 < job["top_p"] <= 1 and not (job["flags"] & 1 and job["constraint"]), "sampling"
    )
    require((job["budget"], job["ending_count"], job["also_ends"]) == (ROOT, 0, 0), "budget")
    if job["scored"]:
        require(2 <= len(set(job["scored"])) == len(job["scored"]) <= 255, "scores")
        require(sampling == [0, 1, 0, 0, 0, 1, 0] and not job["constraint"] and not job["flags"] & 1, "scoring")
    log(**job)
    active[job["id"]] = job | dict(query=0, answers=queue.Queue(), cancelled=False)
    threading.Thread(target=answer, args=(active[job["id"]], script()), daemon=True).start()


log(pid=os.getpid(), arguments=sys.argv[2:])
if START.get("stubborn"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
time.sleep(START.get("slow_start", 0))
if "last_words" in START:
    sys.exit(START["last_words"])
if VERSION == 14:
    send(0x10A, words([1, 2]))
send(
    0x100,
    struct.pack("<IIB", 2, context, START.get("vision", 0))
    + (words([VOCABULARY, 9, 1, STOP]) if VERSION == 14 else b""),
)
while header := sys.stdin.buffer.read(16):
    magic, version, kind, size = struct.unpack("<4sHHQ", header)
    payload = sys.stdin.buffer.read(size)
    require((magic, version) == (b"SPLH", VERSION) and 1 <= kind <= 4, "header")
    (number,) = struct.unpack_from("<Q", payload)
    if kind == 1:
        accept(payload)
    elif kind == 4:
        send(0x107, payload + json.dumps({"schema_version": 6, "ane_ffn": {"state": "split", "share": 0.25}}).encode())
    elif job := active.get(number):
        if kind == 2:
            log(cancel=number)
            job["cancelled"] = True
        else:
            require(struct.unpack_from("<I", payload, 16)[0] * 4 == size - 20, "mask size")
            job["answers"].put((struct.unpack_from("<Q", payload, 8)[0], payload[20:]))
if START.get("stubborn"):
    time.sleep(600)
log(closed=True)
os._exit(0)
