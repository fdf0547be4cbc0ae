"""The fixed scripts that start git in a sandbox."""

import re

from . import git_secrets, git_settings
from .words import quote

_FIND_REPOSITORY = r"""
while [[ $1 == -C ]]; do cd -P -- "$2" || exit 128; shift 2; done
git=$(type -P git) || { echo 'git: command not found' >&2; exit 127; }
cd -P .; top=$PWD
until [[ -z $top || -e $top/.git || ( -f $top/HEAD && -d $top/objects ) ]]; do top=${top%/*}; done
"""
# Marks as unchanged the tracked paths among its arguments that are absent, covered, or links of our writing.
_PASS_OVER = r"""
pass_over() {
    local name names=()
    while IFS= read -r -d '' name; do
        [[ -f $top/$name && ! -L $top/$name ]] || names+=("$name")
    done < <((($#)) && run -C "$top" --literal-pathspecs ls-files -mz -- "$@" 2>/dev/null)
    [[ $names ]] && run -C "$top" update-index --no-split-index --skip-worktree -- "${names[@]}"
}
"""
# Writes a configuration with only the listed settings, and with our stand-in for each filter.
_TAKE_SETTINGS = r"""
settings=$'[core] quotepath = false\n' passed_over=()
while IFS= read -r -d '' line; do
    key=${line%%$'\n'*} value=${line#*$'\n'}
    case $key in
    PASSED_OVER) passed_over+=("$value") ;;
    IGNORE | ATTRIBUTES) mkdir -p "$own/.config/git"; printf %s "$value" >"$own/.config/git/${key#*.}" ;;
    filter.*) key=${key#*.}; settings+="[filter \"${key%.*}\"] clean = "STAND_IN$'\n' ;;
    *) [[ $value == +([a-z0-9]) ]] && settings+="[${key%.*}] ${key#*.} = $value"$'\n' ;;
    esac
done < <([[ -f $common/config ]] && run config --file "$common/config" -z --get-regexp KEYS 2>/dev/null)
printf %s "$settings" >"$own/config" || exit
"""
_OWN_KEYS = {
    "PASSED_OVER": git_settings.PASSED_OVER,
    "IGNORE": git_settings.IGNORE,
    "ATTRIBUTES": git_settings.ATTRIBUTES,
}
_KEYS = [
    *map(re.escape, [*git_settings.PASSED, *_OWN_KEYS.values()]),
    rf"filter\.{git_settings.FILTER_NAME}\.clean",
]
_FILLED_IN = _OWN_KEYS | {
    "KEYS": quote(f"^({'|'.join(_KEYS)})$"),
    "STAND_IN": quote(git_settings.quoted(git_settings.STAND_IN_FILTER)),
}
_TAKE_SETTINGS = re.sub("|".join(_FILLED_IN), lambda found: _FILLED_IN[found[0]], _TAKE_SETTINGS)
# Every program that git can be made to start is named in a configuration; attributes only refer to it. So git
# reads only ours: its "common folder" is a temporary one, with that and links to the repository's data.
# A repository that GIT_DIR names may have any owner.
# Commands that look at the work tree get a copy of the index, as even `git diff` refreshes it.
# With no PATH, git can start only itself.
# Tracked files that were withheld are passed over, or `git diff` would print them as deleted, or fail.
_READ_REPOSITORY = r"""
unset ${!GIT_*} XDG_CONFIG_HOME
dir=$top/.git
if [[ -f $dir ]]; then read -r _ dir <"$dir"; [[ $dir == /* ]] || dir=$top/$dir; fi
if [[ -e $top/.git || -z $top ]]; then export GIT_WORK_TREE=$top/; else dir=$top; set -- --bare "$@"; fi
common=$dir
if [[ -f $dir/commondir ]]; then
    read -r common <"$dir/commondir"; [[ $common == /* ]] || common=$dir/$common
fi
own=$(mktemp -d) || exit; trap 'rm -rf -- "$own"' EXIT
ln -s -- "$common"/{objects,refs,packed-refs,reftable,logs,shallow,worktrees} "$own" || exit
mkdir "$own/info" || exit
for name in exclude grafts attributes; do
    if [[ -f $common/info/$name ]]; then printf '%s\n' "$(<"$common/info/$name")" >"$own/info/$name"; fi
done
{ SECRET_ATTRIBUTES; } >>"$own/info/attributes" || exit
run() {
    GIT_DIR=$dir GIT_COMMON_DIR=$own GIT_INDEX_FILE=$index GIT_OPTIONAL_LOCKS=0 GIT_CONFIG_NOSYSTEM=1 \
        HOME=$own TMPDIR=$own PATH=/dev/null "$git" --no-pager "$@"
}
index=$dir/index
TAKE_SETTINGS
if [[ -f $index && $* =~ status|diff|grep|ls-files|describe ]]; then
    cp --preserve=timestamps -- "$index" "$own" || exit
    index=$own/index
    while IFS= read -r -d '' name; do
        [[ ! -c $top/$name && ( -e $top/$name || ${name##*/} =~ example|sample|template ) ]] && continue
        passed_over+=("$name")
    done < <(run -C "$top" ls-files -z 2>/dev/null | grep -ziE 'SECRET_PATHS')
    pass_over "${passed_over[@]}"
    : >"$index.lock"
fi
[[ $dir == "$PWD/.git" || -z $top ]] && dir=.git
run "$@"
""".replace("SECRET_PATHS", git_secrets.PATHS).replace("SECRET_ATTRIBUTES", git_secrets.ATTRIBUTES)
_READ_REPOSITORY = _READ_REPOSITORY.replace("TAKE_SETTINGS", _TAKE_SETTINGS)
LAUNCHER = _FIND_REPOSITORY + _PASS_OVER + _READ_REPOSITORY
# For a git that no rule binds. It runs as it is, but in a mount, where it could only read.
_UNLESS_MOUNTED = r"""
if [[ -z $top || -w $top || $GIT_DIR || $1 == @(clone|init) ]]; then
    run() { "$git" "$@"; }
    if [[ $top && ! $GIT_DIR ]]; then
        mapfile -d '' passed_over < <(run config -z --get-all PASSED_OVER 2>/dev/null)
        pass_over "${passed_over[@]}" 2>/dev/null
    fi
    exec "$git" "$@"
fi
""".replace("PASSED_OVER", git_settings.PASSED_OVER)
FREE_LAUNCHER = _FIND_REPOSITORY + _PASS_OVER + _UNLESS_MOUNTED + _READ_REPOSITORY
