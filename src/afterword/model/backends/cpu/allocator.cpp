// glibc's posix_memalign, which torch uses, asks for a little more than it needs, so a freed
// tensor's place is too small for the next of the same size. Such holes can add half to the heap.
#include <c10/core/Allocator.h>
#include <malloc.h>
#include <sys/mman.h>

namespace {

constexpr size_t ALIGNMENT = 64, HEADER = 8, PAGE = 4096, SMALL = 1 << 16, HUGE_PAGE = 1 << 21;
c10::Allocator* torchs;

// Huge pages spare a step most of its page faults.
c10::DataPtr in_huge_pages(c10::DataPtr block, size_t size) {
  if (size >= HUGE_PAGE) madvise((void*)(uintptr_t(block.get()) / PAGE * PAGE), size, MADV_HUGEPAGE);
  return block;
}

struct Reusing : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size < SMALL || size > PTRDIFF_MAX) return torchs->allocate(size);
    // With its header a block is whole cache lines, so the one after it is aligned too.
    size = (size + HEADER + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT - HEADER;
    void* block = malloc(size);
    uintptr_t address = uintptr_t(block);
    if (!block || address % ALIGNMENT) {
      free(block);
      return in_huge_pages(torchs->allocate(size), size);
    }
    return in_huge_pages({block, block, raw_deleter(), c10::DeviceType::CPU}, size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return torchs->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t size) const override {
    torchs->copy_data(to, from, size);
  }
} reusing;

// Either allocator must be able to free the other's blocks, and some builds of torch have mimalloc.
bool shares_our_heap(c10::Allocator* allocator) {
  constexpr size_t PROBE = 1 << 26;
  auto in_use = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  size_t before = in_use();
  c10::DataPtr block = allocator->allocate(PROBE);
  return allocator->raw_deleter() && in_use() >= before + PROBE;
}

}  // namespace

extern "C" void reuse_holes(bool wanted) {
  static c10::Allocator* found = torchs = c10::GetAllocator(c10::DeviceType::CPU);
  static bool is_safe = shares_our_heap(found);
  if (is_safe) c10::SetAllocator(c10::DeviceType::CPU, wanted ? &reusing : found);
}
