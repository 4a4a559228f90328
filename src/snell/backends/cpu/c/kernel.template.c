$header

#include "vectors.h"
#include "instructions.h"
$floats

INLINE int kernel$suffix(Frame *frame, i64 task, int first,
    $parameters) {
$dims$body
  return OK;
}

EXPORT i64 tasks$suffix(const i64 *dims) {
$dims  return $tasks;
}

EXPORT f64 operations$suffix(const i64 *dims) {
$dims  return $operations;
}

EXPORT int run$suffix(Frame *frame, const i32 *slots, i64 task, int first) {
  return kernel$suffix(frame, task, first,
    $arguments);
}
