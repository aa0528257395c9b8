#!/bin/sh
# Installs a release of Dewar, and keeps the one before it to go back to.
set -eu

usage() {
    cat <<END
Usage: install.sh --base URL [--version X.Y.Z] [--sha256 HASH] [--prefix DIR]
       install.sh --archive FILE [--sha256 HASH] [--prefix DIR]
       install.sh --rollback | --uninstall [--prefix DIR]

  --base URL      Where the releases are, as an https URL or a folder. Also DEWAR_DOWNLOAD_BASE.
  --version       That release, and not the latest
  --archive FILE  A release archive that is already here, with FILE.sha256 beside it
  --sha256 HASH   Trust this checksum, and not the one beside the archive
  --prefix DIR    Install into DIR/bin and DIR/share. The default is ~/.local.
  --rollback      Go back to the release before. Again goes forward.
  --uninstall     Remove the program. Models and caches stay.
END
}

fail() {
    printf 'error: %s\n' "$1" >&2
    exit "${2:-1}"
}

base=${DEWAR_DOWNLOAD_BASE:-} version='' archive='' wanted='' prefix=${HOME:-}/.local action=install
while [ $# -gt 0 ]; do
    case $1 in
    --rollback | --uninstall) action=${1#--} ;;
    --help | -h) usage && exit ;;
    --base | --version | --archive | --sha256 | --prefix)
        [ -n "${2:-}" ] || fail "$1 needs a value; see --help" 2
        case $1 in
        --base) base=$2 ;;
        --version) version=${2#v} ;;
        --archive) archive=$2 ;;
        --sha256) wanted=$2 ;;
        --prefix) prefix=$2 ;;
        esac
        shift
        ;;
    *) fail "unknown argument $1; see --help" 2 ;;
    esac
    shift
done
case $prefix in /*) ;; *) prefix=$PWD/$prefix ;; esac
# Links are known by their text, so one folder must have one spelling.
rest=''
while [ ! -d "$prefix" ]; do rest=/$(basename "$prefix")$rest prefix=$(dirname "$prefix"); done
prefix=$(cd "$prefix" && pwd -P)
prefix=${prefix%/}$rest
store=$prefix/lib/dewar

current_files() {
    if [ -d "$store/current" ]; then (cd "$store/current" && find bin share -type f); fi
}

# Only the links that this script made.
unlink_files() {
    current_files | while IFS= read -r file; do
        if [ "$(readlink "$prefix/$file")" = "$store/current/$file" ]; then rm "$prefix/$file"; fi
    done
}

switch_to() {
    old=$(readlink "$store/current" || true)
    if [ -n "$old" ] && [ "$old" != "$1" ]; then ln -sfn "$old" "$store/previous"; fi
    unlink_files
    ln -sfn "$1" "$store/current"
    current_files | while IFS= read -r file; do
        mkdir -p "$(dirname "$prefix/$file")"
        [ -e "$prefix/$file" ] || ln -sf "$store/current/$file" "$prefix/$file"
    done
    printf 'Installed %s as %s\n' "$("$prefix/bin/dewar" --version)" "$prefix/bin/dewar"
}

fetch() {
    case $1 in
    https://*) curl --fail --location --progress-bar --proto '=https' --output "$2" "$1" ;;
    *://*) fail "$1 is neither https nor a folder; check --base" ;;
    *) cp -- "$1" "$2" ;;
    esac || fail "cannot get $1; check --base and --version, or --archive and --sha256"
}

if [ "$action" = uninstall ]; then
    [ -d "$store" ] || fail "nothing is installed in $prefix; check --prefix"
    unlink_files
    rm -rf "$store"
    echo "Removed. Models and caches are still in DEWAR_HOME."
    exit
fi
if [ -e "$prefix/bin/dewar" ] && [ "$(readlink "$prefix/bin/dewar")" != "$store/current/bin/dewar" ]; then
    fail "$prefix/bin/dewar was installed in another way; remove it, or give another --prefix"
fi
if [ "$action" = rollback ]; then
    [ -d "$store/previous" ] || fail "$prefix has no earlier release; install one with --version"
    switch_to "$(readlink "$store/previous")"
    exit
fi

if [ -z "$archive" ]; then
    [ -n "$base" ] || fail "give --base or --archive; see --help" 2
    case $(uname -s)-$(uname -m) in
    Linux-x86_64) target=x86_64-unknown-linux-gnu ;;
    Linux-aarch64 | Linux-arm64) target=aarch64-unknown-linux-gnu ;;
    Darwin-x86_64) target=x86_64-apple-darwin ;;
    Darwin-arm64) target=aarch64-apple-darwin ;;
    *) fail "there is no release for $(uname -sm); build Dewar with cargo install" ;;
    esac
    # A shell under Rosetta takes Apple silicon for Intel's.
    if [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ]; then target=aarch64-apple-darwin; fi
    if [ -n "$version" ]; then folder=download/v$version; else folder=latest/download; fi
    archive=${base%/}/$folder/dewar-$target.tar.gz
fi

scratch=$(mktemp -d) staged=''
trap 'rm -rf "$scratch" ${staged:+"$staged"}' EXIT
trap 'exit 130' INT TERM HUP
fetch "$archive" "$scratch/archive"
if [ -z "$wanted" ]; then
    fetch "$archive.sha256" "$scratch/checksum"
    wanted=$(LC_ALL=C grep -Eo '[0-9a-fA-F]{64}' "$scratch/checksum" | head -n 1)
fi
if command -v sha256sum >/dev/null; then found=$(sha256sum <"$scratch/archive"); else found=$(shasum -a 256 <"$scratch/archive"); fi
found=${found%% *}
if [ "$found" != "$(printf %s "$wanted" | tr A-F a-f)" ]; then
    fail "the checksum of $archive is $found, and not ${wanted:-any that was given}; nothing was installed. Download it again."
fi

mkdir -p "$store" || fail "cannot write to $prefix; give another --prefix"
staged=$(mktemp -d "$store/.new.XXXXXX")
chmod 755 "$staged"
tar -xzf "$scratch/archive" -C "$staged" --strip-components 1 --no-same-owner || fail "$archive is no release archive; check its name"
said=$("$staged/bin/dewar" --version) || fail "that release does not run here; build Dewar with cargo install"
[ -z "$version" ] || [ "$said" = "dewar $version" ] || fail "the archive holds $said, and not $version; check --base"
name=${said#dewar }-$(printf %.8s "$found")
[ -d "$store/$name" ] || mv "$staged" "$store/$name"
switch_to "$name"
for release in "$store"/[0-9]*; do
    case ${release##*/} in "$name" | "$(readlink "$store/previous")") ;; *) rm -rf "$release" ;; esac
done
case :$PATH: in *:"$prefix/bin":*) ;; *) printf 'Add %s to your PATH.\n' "$prefix/bin" ;; esac
