// The native kernels, registered as operators so that every engine can call them.

// One build serves every release of torch from 2.11 on. Beyond the stable interface it takes only the two
// functions with which a SmallVector grows; a torch without them fails to load it, and gets its own build.
#include <c10/util/SmallVector.h>
#define TORCH_TARGET_VERSION 0x020b000000000000

#include "attention.h"
#include "boxing.h"
#include "fused.h"
#include "pool.h"
#include "stored.h"

// Implements the operators that `kernels.py` has defined in `space`.
extern "C" [[gnu::visibility("default")]] int lastuse_implement(const char* space) {
  using namespace lastuse;
  TorchLibraryHandle library;
  int failure = aoti_torch_library_init_impl(space, "CPU", __FILE__, __LINE__, &library);
  const auto implement = [&](const char* name, void (*boxed)(StableIValue*, uint64_t, uint64_t)) {
    failure = failure || torch_library_impl(library, name, boxed, TORCH_ABI_VERSION);
  };
  implement("fused", TORCH_BOX(Forms<fused>::anew));
  implement("fused_", TORCH_BOX(Forms<fused>::over));
  implement("product", TORCH_BOX(Forms<product>::anew));
  implement("product_", TORCH_BOX(Forms<product>::over));
  implement("add_to_total_", TORCH_BOX(Operator<add_to_total>::call));
  implement("convolve", TORCH_BOX(Forms<convolve>::anew));
  implement("convolve_", TORCH_BOX(Forms<convolve>::over));
  implement("attend", TORCH_BOX(Operator<attend>::call));
  implement("attend_totalling", TORCH_BOX(Operator<attend_totalling>::call));
  implement("max_pool", TORCH_BOX(Operator<max_pool>::call));
  implement("decode_", TORCH_BOX(Operator<decode>::call));
  implement("stored_product_", TORCH_BOX(Operator<stored_product>::call));
  implement("pinned_product", TORCH_BOX(Operator<pinned_product>::call));
  implement("set_pin", TORCH_BOX(Operator<set_pin>::call));
  return failure;
}

extern "C" [[gnu::visibility("default")]] int lastuse_panel_width() { return lastuse::kPanel; }

extern "C" [[gnu::visibility("default")]] int lastuse_has_pairs() { return lastuse::kHasPairs; }
