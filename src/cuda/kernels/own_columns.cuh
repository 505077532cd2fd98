/* For a thread that keeps to the same run of columns, and holds the epilogue's tables for it in registers. */
#pragma once

/* Columns from `end` on get the values of the last. */
DEVICE void read_own_columns(const Arguments &args, Index first, Index end, float (&columns)[TABLE_ROOM][RUN])
{
    EACH(e, RUN) {
        float values[TABLE_ROOM];
        read_columns(args, min(first + e, end - 1), values);
        EACH(table, TABLES)
            columns[table][e] = values[table];
    }
}
