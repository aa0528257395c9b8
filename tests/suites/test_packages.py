"""Release archives, `install.sh`, `cargo install`, and the files around them."""

import hashlib
import io
import os
import plistlib
import re
import shutil
import subprocess
import tarfile
import tomllib

import pytest
from conftest import DEWAR, ROOT, TARGET, run

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
QUESTION = ["run", "--temperature", 0, "--max-tokens", 20, "What is the capital of France?"]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases") / "latest/download"
    run(ROOT / "packaging/archive", DEWAR, folder)
    (path,) = folder.glob("*.tar.gz")
    return path


class Home:
    def __init__(self, folder):
        self.folder = folder / "a home, à moi"
        self.folder.mkdir()
        self.prefix, self.options = (
            self.folder / ".local",
            dict(cwd=self.folder, env={"HOME": self.folder, "PATH": "/usr/bin:/bin"}),
        )

    def install(self, *flags):
        done = subprocess.run([ROOT / "install.sh", *flags], capture_output=True, text=True, **self.options)
        return done.returncode, done.stderr

    def dewar(self, *arguments):
        return run(self.prefix / "bin/dewar", *arguments, **self.options).stdout


def stand_in(archive, version):
    """Another release, whose program only says its version."""
    path = archive.parents[2] / f"download/v{version}" / archive.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as packed:
        for name in "bin/dewar", "share/man/man1/dewar-old.1":
            entry, script = tarfile.TarInfo(f"dewar/{name}"), f"#!/bin/sh\necho dewar {version}\n".encode()
            entry.size, entry.mode = len(script), 0o755
            packed.addfile(entry, io.BytesIO(script))
    checksum = hashlib.sha256(path.read_bytes()).hexdigest().upper()
    path.with_name(f"{path.name}.sha256").write_text(f"\ufeff{checksum}\r\n")


def test_an_archive_installs_answers_rolls_back_and_goes(archive, smol, tmp_path):
    home, base = Home(tmp_path), archive.parents[2]
    assert home.install("--archive", archive, "--prefix", "./.local/")[0] == 0
    assert "Paris" in home.dewar(*QUESTION, "--model", smol["folder"])
    share = home.prefix / "share"
    assert "max\\-memory" in (share / "man/man1/dewar-serve.1").read_text() and not list(share.glob("man/man1/*pdf*"))
    complete = (
        'source "$0"; COMP_WORDS=(dewar serve --clu); COMP_CWORD=2; _dewar dewar --clu serve; echo ${COMPREPLY[@]}'
    )
    assert run("bash", "-c", complete, share / "bash-completion/completions/dewar").stdout == "--cluster\n"
    assert "rustls" in (share / "doc/dewar/THIRD-PARTY-NOTICES").read_text()
    assert "no earlier release" in home.install("--rollback")[1]

    for version in "0.0.1", "0.0.2":
        stand_in(archive, version)
    steps = [
        (["--version", "0.0.1"], "0.0.1"),
        (["--rollback"], VERSION),
        (["--version", "v0.0.2"], "0.0.2"),
        ([], VERSION),
        ([], VERSION),
        (["--rollback"], "0.0.2"),
        (["--rollback"], VERSION),
    ]
    for flags, version in steps:
        assert home.install("--base", base, *flags) == (0, "") and home.dewar("--version") == f"dewar {version}\n"
        assert all(path.exists() for path in home.prefix.rglob("*"))
    assert len(list(home.prefix.glob("lib/dewar/[0-9]*"))) == 2
    assert home.install("--uninstall")[0] == 0 and all(path.is_dir() for path in home.prefix.rglob("*"))


def test_a_wrong_checksum_installs_nothing_and_another_dewar_is_left_alone(archive, tmp_path):
    home, copy = Home(tmp_path), shutil.copytree(archive.parent, tmp_path / "copy") / archive.name
    copy.write_bytes(copy.read_bytes() + b"\0")
    for flags, cause in [
        (["--archive", copy], "nothing was installed"),
        (["--archive", archive, "--sha256", "0" * 64], "nothing was installed"),
        (["--base", archive.parents[2], "--version", "9.9.9"], "cannot get"),
        (["--base", "http://127.0.0.1:1"], "neither https nor a folder"),
    ]:
        status, said = home.install(*flags)
        assert status == 1 and cause in said and not list(home.folder.iterdir())
    (home.prefix / "bin").mkdir(parents=True)
    (home.prefix / "bin/dewar").write_text("mine")
    assert "another way" in home.install("--archive", archive)[1] and (home.prefix / "bin/dewar").read_text() == "mine"


def test_the_formula_and_the_units_are_well_formed(archive, tmp_path):
    targets = [f"{cpu}-{system}" for system in ("apple-darwin", "unknown-linux-gnu") for cpu in ("aarch64", "x86_64")]
    for number, target in enumerate(targets):
        (tmp_path / f"dewar-{target}.tar.gz.sha256").write_text(f"{number:064}  a\n")
    formula = run(ROOT / "packaging/formula", "https://example.org/releases/", VERSION, tmp_path).stdout
    run("ruby", "-c", input=formula)
    assert re.findall(r'url "(.*)"\s*sha256 "(.*)"', formula) == [
        (f"https://example.org/releases/download/v{VERSION}/dewar-{target}.tar.gz", f"{number:064}")
        for number, target in enumerate(targets)
    ]
    assert Home(tmp_path).install("--archive", archive)[0] == 0
    (home,) = tmp_path.glob("a home*")
    options = dict(env={"HOME": home, "XDG_RUNTIME_DIR": tmp_path, "PATH": "/usr/bin:/bin"})
    assert run("systemd-analyze", "--user", "verify", ROOT / "packaging/dewar.service", **options).stderr == ""
    agent = plistlib.loads((ROOT / "packaging/dewar.plist").read_bytes())
    (home / "Library/Logs").mkdir(parents=True)
    subprocess.run(
        agent["ProgramArguments"],
        env={"HOME": home, "DEWAR_MODEL": "smoll", "DEWAR_PORT": "0"} | agent["EnvironmentVariables"],
    )
    assert "unknown model" in (home / "Library/Logs/dewar.log").read_text()


@pytest.mark.slow
def test_cargo_installs_the_last_commit_from_a_git_url(tmp_path, request):
    clone = tmp_path / "clone"
    run("git", "clone", "--quiet", ROOT, clone)
    # The libraries are built already in TARGET. Cargo moves the program out of it, and later tests need one there.
    kept = shutil.copy2(DEWAR, tmp_path / "kept")
    request.addfinalizer(lambda: shutil.move(kept, DEWAR))
    run("cargo", "install", "--locked", "--git", clone.as_uri(), "dewar", "--root", tmp_path, "--target-dir", TARGET)
    shutil.rmtree(clone)
    environment = os.environ | {"HOME": str(tmp_path), "DEWAR_HOME": ""}
    assert "Paris" in run(tmp_path / "bin/dewar", *QUESTION, "--model", "smol:135m", cwd="/", env=environment).stdout
