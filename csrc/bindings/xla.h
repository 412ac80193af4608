// The op as a custom call of XLA's foreign function interface.
#pragma once

namespace qknorm {

// An XLA_FFI_Handler, or null in a build that had no XLA headers.
void* xla_handler();

}  // namespace qknorm
