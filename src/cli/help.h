#pragma once

#include <stdio.h>

#include "commands.h"

/* The help of one command, or the list of commands if it is null. */
void print_help(FILE *stream, const Command *command);
