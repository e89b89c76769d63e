# Set-up shared by scripts/demo, scripts/check and benchmarks/run. Source it; each step does nothing the
# second time. Written for bash 3.2, which macOS ships.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
TOOLS=$ROOT/.tools
TORCH=torch==2.13.0
AZURITE=azurite@3.35.0
# Debian keeps nginx in /usr/sbin, which an ordinary user's PATH lacks.
export PATH=$VENV/bin:$PATH:$TOOLS/bin:/usr/sbin
if [ "$(uname)" = Darwin ]; then
    PATH="$PATH:/Applications/Google Chrome.app/Contents/MacOS:/Applications/Chromium.app/Contents/MacOS"
fi

say() { printf '==> %s\n' "$*" >&2; }
fail() { printf 'error: %s\n' "$*" >&2; exit 1; }

# Succeeds if any of the named programs is there.
have() {
    local name
    for name in "$@"; do
        command -v "$name" >/dev/null && return
    done
    return 1
}

make_venv() {
    "$VENV/bin/python" -c 'import pip' 2>/dev/null && return
    local python
    for python in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            say "Making $VENV"
            "$python" -m venv "$VENV" ||
                fail "Could not make a virtual environment. On Debian or Ubuntu, install python3-venv."
            return
        fi
    done
    fail "Python 3.11 or later is needed. Install it, or name it: PYTHON=/path/to/python $0"
}

# Microsoft's emulator of Azure Blob Storage.
install_azurite() {
    have azurite-blob && return
    say "Installing $AZURITE"
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$VENV/azurite" "$AZURITE"
    ln -sf "$VENV/azurite/node_modules/.bin/azurite-blob" "$VENV/bin/"
}

# install_project [extra]
install_project() {
    local extra=${1:-} stamp wanted
    make_venv
    stamp=$VENV/.installed-${extra:-core}
    wanted="$ROOT $TORCH $(cksum <"$ROOT/pyproject.toml")"
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    # torch comes first and pinned, so that no other package's range chooses it.
    say "Installing $TORCH"
    "$VENV/bin/python" -m pip install --quiet "$TORCH"
    say "Installing shardscope${extra:+[$extra]}"
    "$VENV/bin/python" -m pip install --quiet --editable "$ROOT${extra:+[$extra]}"
    echo "$wanted" >"$stamp"
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        fail "This needs root, and there is no sudo: $*"
    fi
}

# Debian starts a daemon as it installs it, unless policy-rc.d says no. The tests start their own.
apt_install() {
    say "Installing with apt: $*"
    as_root bash -euc '
        policy=/usr/sbin/policy-rc.d
        if [ ! -e $policy ]; then
            trap "rm -f $policy" EXIT
            printf "#!/bin/sh\nexit 101\n" >$policy
            chmod +x $policy
        fi
        export DEBIAN_FRONTEND=noninteractive
        apt-get update -qq
        apt-get install -qq -y --no-install-recommends "$@" >/dev/null
        for package in "$@"; do
            case $package in
                prometheus* | nginx) systemctl disable "$package" >/dev/null 2>&1 || true ;;
            esac
        done
    ' apt_install "$@"
}

conda_install() {
    local manager action=create
    [ -d "$TOOLS/conda-meta" ] && action=install
    for manager in micromamba mamba conda; do
        if have "$manager"; then
            say "Installing from conda-forge into $TOOLS: $*"
            "$manager" "$action" --quiet --yes --prefix "$TOOLS" --override-channels --channel conda-forge "$@"
            return
        fi
    done
    fail "The tests need these conda-forge packages: $*. Install micromamba, mamba or conda and run this" \
        "again, or put their programs on PATH."
}

# The real programs that the tests run against.
install_services() {
    local system="" conda=""
    have minio || conda+=" minio-server"
    have azurite-blob npm || conda+=" nodejs=20"
    have docker-compose || conda+=" docker-compose"
    { have prometheus && have promtool; } || system+=" prometheus"
    have nginx || system+=" nginx"

    if [ "$(uname)" = Darwin ]; then
        have chromium Chromium "Google Chrome" || system+=" google-chrome"
        have alertmanager ||
            say "brew has no alertmanager: its tests fail until you put its release binary in $TOOLS/bin"
    else
        have chromium chromium-browser google-chrome || system+=" chromium"
        have alertmanager prometheus-alertmanager || system+=" prometheus-alertmanager"
        have bsdtar || system+=" libarchive-tools"
    fi

    # Azurite waits for conda-forge, which may bring npm. The system's packages need neither.
    {
        [ -z "$conda" ] || conda_install $conda
        install_azurite
    } &
    local others=$!
    if [ -z "$system" ]; then
        :
    elif [ "$(uname)" = Darwin ] && have brew; then
        say "Installing with brew:$system"
        brew install $system
    elif have apt-get; then
        apt_install $system
    else
        fail "The tests need these packages, and there is neither apt nor brew to install them:$system"
    fi
    wait "$others"
}
