#include "base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct Child {
    pid_t id;
    int pipe;
} Child;

static void end_child(void *resource)
{
    const Child *child = resource;
    if (child->id) {
        kill(child->id, SIGKILL);
        waitpid(child->id, NULL, 0);
    }
    close(child->pipe);
}

static Status start(Arena *arena, const Spawn *spawn, Child *child, Error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return fail(err, KILN_IO_FAILED, "cannot start %s: %s", spawn->arguments[0], strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (spawn->captures_errors)
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    const int error =
        posix_spawn(&child->id, spawn->arguments[0], &actions, NULL, (char *const *)spawn->arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    *child = (Child){error ? 0 : child->id, ends[0]};
    arena_own(arena, end_child, child);
    return error ? fail(err, KILN_IO_FAILED, "cannot start %s: %s", spawn->arguments[0], strerror(error)) : KILN_OK;
}

static Status watch(const Spawn *spawn, Child *child, Text *output, Finished *finished, Error *err)
{
    enum { POLL_MILLISECONDS = 100 };
    const double started = clock_seconds();
    while (!finished->timed_out) {
        char bytes[4096];
        TRY(report_progress(spawn->reporter, spawn->task, spawn->done, spawn->total, err));
        const bool is_ready = poll(&(struct pollfd){child->pipe, POLLIN}, 1, POLL_MILLISECONDS) > 0;
        const ssize_t count = is_ready ? read(child->pipe, bytes, sizeof bytes) : -1;
        if (!count)
            break;
        if (count > 0)
            text_append(output, bytes, count);
        finished->timed_out = spawn->time_limit > 0 && clock_seconds() - started > spawn->time_limit;
    }
    if (finished->timed_out)
        kill(child->id, SIGKILL);
    int status = 0;
    while (waitpid(child->id, &status, 0) < 0 && errno == EINTR)
        continue;
    child->id = 0;
    finished->output = output->chars;
    finished->status = WEXITSTATUS(status);
    finished->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    /* Ctrl-C reaches the child too, and its end is then no result. */
    return report_progress(spawn->reporter, spawn->task, spawn->done, spawn->total, err);
}

Status process_run(Arena *arena, const Spawn *spawn, Finished *finished, Error *err)
{
    Arena *scratch = arena_create(arena);
    Child *child = NEW(scratch, Child);
    Text output = text_create(arena);
    *finished = (Finished){0};
    Status status = start(scratch, spawn, child, err);
    if (status == KILN_OK)
        status = watch(spawn, child, &output, finished, err);
    arena_destroy(scratch);
    return status;
}
