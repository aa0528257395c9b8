# Builds the stand-in for NVIDIA's driver as $(OUT)/libcuda.so. `.ci/cuda` runs this.
KERNELS = ../../crates/gpu/src/cuda/kernels
CXXFLAGS = -std=c++20 -O1 -fPIC -fcf-protection=none -Wall -Werror -isystem $(DEWAR_NVIDIA_TOOLS)/cuda_runtime/include
# The same roundings as the PTX. A misaligned load is an error on a card too.
KERNEL_FLAGS = -mavx2 -mfma -mf16c -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wno-unknown-pragmas \
	-Wno-parentheses -Wno-maybe-uninitialized -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error

$(OUT)/libcuda.so: $(OUT)/kernels.o $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))
	$(CXX) -shared $^ -o $@

$(OUT)/kernels.o: $(wildcard $(KERNELS)/*) hardware.h block.h Makefile
	$(CXX) $(CXXFLAGS) $(KERNEL_FLAGS) -I. -x c++ -c $(KERNELS)/kernels.cu -o $@

$(OUT)/%.o: %.cpp block.h driver.h Makefile
	$(CXX) $(CXXFLAGS) -c $< -o $@
