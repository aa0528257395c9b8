// Plain types, and what every kernel is given.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Each is loaded or stored by one instruction.
struct alignas(8) Pair {
    u32 words[2];
};

struct alignas(16) Quad {
    u32 words[4];
};

// A kernel's first argument, as `Arguments` in `call.rs`. The second is a copy of the first words of `params`.
struct Launch {
    u32* params;
    const u32* tables;
    u32* values;
    const Quad* weights;
    u8* state;
    // A long launch is cut into pieces along y, and a piece's blocks count from zero.
    u32 first_y;
    // What differs between the launches of one dispatch.
    u32 argument;
};

#define PRAGMA(text) _Pragma(#text)
#define UNROLLED PRAGMA(unroll)
#define UNROLLED_BY(count) PRAGMA(unroll count)
#define ROLLED PRAGMA(unroll 1)
