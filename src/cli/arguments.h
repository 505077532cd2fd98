/* Reading the command line. The library's table of options and the few here drive both parsing and help. */
#pragma once

#include "commands.h"

/* The options that the command line takes, its own after the library's. Null past the last. */
const kiln_option_info *option_at(int index);
/* `words` has spaces between. */
bool has_word(const char *words, const char *word);
bool command_takes(const Command *command, const kiln_option_info *option);

/* Fills in `request`, whose options must exist. Options may stand anywhere. Fails with KILN_BAD_USAGE. */
kiln_status parse_arguments(int argc, char **argv, Request *request, kiln_error *err);
