// The text of each thread's last error.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "internal.h"

static _Thread_local char text[ERROR_BYTES];

const char* farm_error(void) { return text; }

FarmStatus fail(FarmStatus status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof(text), format, values);
  va_end(values);
  return status;
}

void extend_message(const char* format, ...) {
  const size_t used = strlen(text);
  va_list values;
  va_start(values, format);
  vsnprintf(text + used, sizeof(text) - used, format, values);
  va_end(values);
}
