/* For a thread that keeps to the same run of columns, and holds the epilogue's tables for it in registers. */
#pragma once

/* Columns from `end` on get the values of the last. `args` may be those of a part of the kernel. */
template <class Args, int ROOM, int N>
DEVICE void read_own_columns(const Args &args, Index first, Index end, float (&columns)[ROOM][N])
{
    EACH(e, N) {
        float values[ROOM] = {};
        read_columns(args, min(first + e, end - 1), values);
        EACH(table, ROOM)
            columns[table][e] = values[table];
    }
}
