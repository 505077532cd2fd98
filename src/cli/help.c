#include "help.h"

#include <string.h>

#include "arguments.h"

enum { HELP_COLUMN = 28, LINE_WIDTH = 100 };

static void print_wrapped(FILE *stream, int column, const char *text)
{
    while (*text) {
        const int length = (int)strcspn(text, " ");
        if (column + 1 + length > LINE_WIDTH) {
            fputc('\n', stream);
            column = 0;
        }
        column += fprintf(stream, "%*s%.*s", column < HELP_COLUMN ? HELP_COLUMN - column : 1, "", length, text);
        text += length + strspn(text + length, " ");
    }
    fputc('\n', stream);
}

static void print_option(FILE *stream, const Command *command, const kiln_option_info *option)
{
    const bool is_output = !strcmp(option->name, "output");
    int column =
        fprintf(stream, "  %s--%s %s", is_output ? "-o, " : "", option->name, option->value ? option->value : "");
    if (column >= HELP_COLUMN) {
        fputc('\n', stream);
        column = 0;
    }
    print_wrapped(stream, column, is_output ? command->output_help : option->help);
}

static void print_command(FILE *stream, const Command *command)
{
    fprintf(stream, "usage: kiln %s %s%s[options]\n\n%s\n", command->name, command->usage, *command->usage ? " " : "",
            command->summary);
    const char *group = "";
    const kiln_option_info *option;
    for (int i = 0; (option = option_at(i)); i++) {
        if (!command_takes(command, option))
            continue;
        if (strcmp(group, option->group) != 0)
            fprintf(stream, "\n%s:\n", option->group);
        group = option->group;
        print_option(stream, command, option);
    }
    if (*command->example)
        fprintf(stream, "\nExample:\n  kiln %s %s\n", command->name, command->example);
}

static void print_overview(FILE *stream)
{
    fputs("usage: kiln COMMAND [options]\n\n"
          "kiln compiles an ONNX model for an NVIDIA GPU or the CPU, and checks it on your data.\n\nCommands:\n",
          stream);
    const Command *command;
    for (int i = 0; (command = command_at(i)); i++)
        fprintf(stream, "  %-10s%s\n", command->name, command->summary);
    fputs("  trtexec   Build and time a model, with the flags of TensorRT's trtexec.\n"
          "\nA MODEL is an ONNX file or an engine. \"kiln COMMAND --help\" lists the options of a command.\n"
          "Exit status: 0 done, 1 failed, 2 wrong usage, 3 a check was missed.\n",
          stream);
}

void print_help(FILE *stream, const Command *command)
{
    if (command)
        print_command(stream, command);
    else
        print_overview(stream);
}
