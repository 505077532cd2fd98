#pragma once

#include "base/file.h"

/* For a file that could not be read: if it is of a kind that people often give by mistake, the message becomes what it
 * is and what to do. Returns `status` either way. */
Status explain_wrong_file(Error *err, Status status, const char *path, Bytes contents);
