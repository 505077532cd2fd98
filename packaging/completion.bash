# Completion for bash, and for zsh after bashcompinit. The words come from the command's own help.
_kiln() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} words
    if ((COMP_CWORD == 1)); then
        words=$("${COMP_WORDS[0]}" --help | awk '/^  [a-z]/ { print $1 }')
    elif [[ $current == -* ]]; then
        words=$("${COMP_WORDS[0]}" "${COMP_WORDS[1]}" --help 2>/dev/null | grep -oE -- ' --[A-Za-z][A-Za-z0-9-]*' | sort -u)
    else
        words=$("${COMP_WORDS[0]}" "${COMP_WORDS[1]}" --help 2>/dev/null |
            awk -v option="$previous" '$1 == option && $2 ~ /^[a-z0-9].*\|/ { gsub(/\[[^]]*\]|\|/, " ", $2); print $2 }')
    fi
    COMPREPLY=($(compgen -W "$words" -- "$current"))
}
complete -o default -F _kiln kiln
