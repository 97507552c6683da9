#!/bin/bash
# Stands in for iptables-restore and iptables-save. Files beside it choose its faults:
#   refuse   patterns of lines that the "kernel" turns down, in the backend's own words
#   hang     a pattern; the first input that matches it never returns
#   before   a script to run before the next restore of a DNAT rule
#   always   a script that every restore sources first, and that may sleep, exit or kill it
#   version  1.6.0, 1.8.2 or 1.8.4, to behave as that release was seen to
here="${0%/*}" name="${0##*/}"
job="${name##*-}" tool="${name%-*}"
[[ $tool == *-* ]] || tool+=-@PLAIN@
real="@REAL@/$tool-$job"
version="$(cat "$here/version" 2>/dev/null)"
echo "$tool-$job $*" >>"$here/calls"
[ "$job" = restore ] || exec "$real" "$@"
# shellcheck source=/dev/null
[ ! -s "$here/always" ] || . "$here/always"

if [ "$version" = 1.6.0 ]; then
    # It goes on after an unknown option, and takes what follows that as its input file.
    [ "$1" != --version ] || { echo "$0: unrecognized option '--version'" >&2; exit 0; }
    [ "$1" != -w ] || { printf "%s: invalid option -- 'w'\nCan't open %s\n" "$0" "$2" >&2; exit 1; }
    if [ /proc/self/ns/net -ef /proc/$PPID/ns/net ]; then
        if flock -n /run/xtables.lock true; then echo "ran without the lock" >>"$here/calls"; fi
    elif ! flock -n /run/xtables.lock true; then
        echo "a trial ran under the lock" >>"$here/calls"
    fi
    export XTABLES_LOCKFILE="$here/unshared.lock"
elif [ "$1" = --version ]; then
    "$real" --version | sed "${version:+s/v[0-9.]*/v$version/}"
    exit
fi

input="$(cat)"
[ "$version" != 1.8.4 ] || input="$(sed '/^$/Q' <<<"$input")"
echo "$input" >"$here/last"
if [ -s "$here/hang" ] && grep -qEf "$here/hang" <<<"$input"; then
    rm "$here/hang"
    exec sleep 600
fi
if [ -s "$here/before" ] && [[ $input == *DNAT* ]]; then sh "$here/before"; fi

# fail_at LINE STATUS MESSAGE  The tables before the faulty one are committed, as by the real tools.
fail_at() {
    head -n "$1" <<<"$input" | tac | sed -n '/^COMMIT/,$p' | tac | "$real" "${arguments[@]}"
    echo "$3" >&2
    exit "$2"
}
arguments=("$@")
if [[ $tool == *nft && $version == 1.8.4 ]]; then
    # It cannot delete a rule that an earlier commit of the same run has added.
    line="$(awk '/^COMMIT/ {for (rule in new) old[rule]} /^-[AI]/ {new[substr($0, 3)]}
        /^-D/ && substr($0, 3) in old {print NR; exit}' <<<"$input")"
    [ -z "$line" ] || fail_at "$line" 4 "line $line: RULE_DELETE failed (No such file or directory): rule in chain"
elif [[ $tool == *nft && $version == 1.8.2 ]]; then
    # A match that it first meets while searching for a rule to delete cannot be parsed afterwards.
    line="$(awk '/-m conntrack/ && walked {print NR; exit} /-m conntrack/ {exit} /^-D/ {walked = 1}' <<<"$input")"
    [ -z "$line" ] || fail_at "$line" 2 "iptables-restore v1.8.2 (nf_tables): unknown option \"--ctstate\"
Error occurred at line: $line"
    # Deleting a rule that the same commit has added empties its chain.
    input="$(awk '/^COMMIT/ {delete new} /^-[AI]/ {new[substr($0, 3)]}
        /^-D/ && substr($0, 3) in new {$0 = "-F " $2} {print}' <<<"$input")"
fi

if [ -s "$here/refuse" ]; then
    line="$(awk -v tool="$tool" '{print tool, $0}' <<<"$input" | grep -nEf "$here/refuse" -m1 | cut -d: -f1)"
fi
[ -n "$line" ] || exec "$real" "$@" <<<"$input"
[[ $tool != *nft ]] || fail_at "$line" 4 "line $line: RULE_APPEND failed (No such file or directory): rule in chain"
fail_at "$line" 1 "$name: line $(awk -v from="$line" 'NR >= from && /^COMMIT/ {print NR; exit}' <<<"$input") failed"
