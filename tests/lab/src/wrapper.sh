#!/bin/bash
# Stands in for iptables-restore and iptables-save. Files beside it choose its faults:
#   refuse   patterns of lines that the "kernel" turns down, in the backend's own words
#   hang     a pattern; the first input that matches it never returns
#   before   a script to run before the next restore of a DNAT rule
#   version  1.6.0, 1.8.2 or 1.8.4, to behave as that release does
here="${0%/*}" name="${0##*/}"
job="${name##*-}" tool="${name%-*}"
[[ $tool == *-* ]] || tool+=-@PLAIN@
real="@REAL@/$tool-$job"
version="$(cat "$here/version" 2>/dev/null)"
echo "$tool-$job $*" >>"$here/calls"
[ "$job" = restore ] || exec "$real" "$@"

if [ "$version" = 1.6.0 ]; then
    # It has no --version and no -w, and takes what follows an unknown option as its input file.
    [ "$1" != --version ] || { echo "$name: unrecognized option '--version'" >&2; exit 0; }
    [ "$1" != -w ] || { echo "Can't open $2: No such file or directory" >&2; exit 1; }
    if flock -n /run/xtables.lock true; then echo "ran without the lock" >>"$here/calls"; fi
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
if [ -s "$here/refuse" ]; then
    line="$(awk -v tool="$tool" '{print tool, $0}' <<<"$input" | grep -nEf "$here/refuse" -m1 | cut -d: -f1)"
fi
[ -n "$line" ] || exec "$real" "$@" <<<"$input"

# The tables before the faulty one are committed, as the real tools commit them.
head -n "$line" <<<"$input" | tac | sed -n '/^COMMIT/,$p' | tac | "$real" "$@"
if [[ $tool == *nft ]]; then
    echo "line $line: RULE_APPEND failed (No such file or directory): rule in chain" >&2
    exit 4
fi
echo "$name: line $(awk -v from="$line" 'NR >= from && /^COMMIT/ {print NR; exit}' <<<"$input") failed" >&2
exit 1
