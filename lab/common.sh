# shellcheck shell=bash
# Shared by the scripts in this folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdmux-lab}
export PATH=$cache/bin:$PATH:/usr/sbin:/sbin

say() { printf '%s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

# Prints "debian" or "ubuntu", also for their derivatives, and nothing elsewhere.
distribution() {
    local family
    family=$(sed -n 's/^ID\(_LIKE\)\?=//p' /etc/os-release 2>/dev/null)
    case $family in
    *ubuntu*) echo ubuntu ;;
    *debian*) echo debian ;;
    esac
}

# await SECONDS COMMAND...: runs the command until it succeeds.
await() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

# Prints where cargo puts what it builds.
target_dir() {
    cargo metadata --manifest-path "$root/Cargo.toml" --format-version 1 --no-deps |
        sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}

# Ends this shell's background jobs, and waits until they have gone.
stop_jobs() {
    local job
    for job in $(jobs -p); do kill "$job" 2>/dev/null || true; done
    wait
}

# Prints a loopback port on which nothing listens, from FIRST upwards.
free_port() {
    local port=$1
    while (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do port=$((port + 1)); done
    echo "$port"
}
