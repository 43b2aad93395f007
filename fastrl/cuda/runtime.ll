; What numba's code calls on a GPU. These definitions take the place of the host's when the two are linked.

declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()

; The changes to cells that rows share. Floats that are not negative are in the order of their bits.

define void @fastrl_add_int64(ptr %cell, i64 %value) {
  %old = atomicrmw add ptr %cell, i64 %value monotonic
  ret void
}

define void @fastrl_add_float32(ptr %cell, float %value) {
  %old = atomicrmw fadd ptr %cell, float %value monotonic
  ret void
}

define void @fastrl_max_int64(ptr %cell, i64 %value) {
  %old = atomicrmw max ptr %cell, i64 %value monotonic
  ret void
}

define void @fastrl_max_float64(ptr %cell, double %value) {
  %bits = bitcast double %value to i64
  %old = atomicrmw max ptr %cell, i64 %bits monotonic
  ret void
}

; A copy whose size is not known while compiling. LLVM's own moves single bytes, and this one words where it can.

define void @fastrl_copy(ptr %to, ptr %from, i64 %size) {
start:
  %a = ptrtoint ptr %to to i64
  %b = ptrtoint ptr %from to i64
  %both = or i64 %a, %b
  %all = or i64 %both, %size
  %spare = and i64 %all, 3
  %aligned = icmp eq i64 %spare, 0
  %none = icmp slt i64 %size, 1
  br i1 %none, label %end, label %choose
choose:
  br i1 %aligned, label %words, label %bytes
words:
  %word = phi i64 [0, %choose], [%next_word, %words]
  %word_from = getelementptr i8, ptr %from, i64 %word
  %word_to = getelementptr i8, ptr %to, i64 %word
  %four = load i32, ptr %word_from, align 4
  store i32 %four, ptr %word_to, align 4
  %next_word = add i64 %word, 4
  %more_words = icmp slt i64 %next_word, %size
  br i1 %more_words, label %words, label %end
bytes:
  %byte = phi i64 [0, %choose], [%next_byte, %bytes]
  %byte_from = getelementptr i8, ptr %from, i64 %byte
  %byte_to = getelementptr i8, ptr %to, i64 %byte
  %one = load i8, ptr %byte_from
  store i8 %one, ptr %byte_to
  %next_byte = add i64 %byte, 1
  %more_bytes = icmp slt i64 %next_byte, %size
  br i1 %more_bytes, label %bytes, label %end
end:
  ret void
}

; The strides of a reshaped array, whose own must be those of C order. Both walks go from the last axis to the first.

define i32 @numba_attempt_nocopy_reshape(i64 %axes, ptr %shape, ptr %strides, i64 %new_axes, ptr %new_shape,
                                         ptr %new_strides, i64 %item, i32 %fortran) {
start:
  br label %check
check:
  %left = phi i64 [%axes, %start], [%axis, %compare]
  %expected = phi i64 [%item, %start], [%wider, %compare]
  %checked = icmp eq i64 %left, 0
  br i1 %checked, label %fill, label %compare
compare:
  %axis = sub i64 %left, 1
  %side_cell = getelementptr i64, ptr %shape, i64 %axis
  %stride_cell = getelementptr i64, ptr %strides, i64 %axis
  %side = load i64, ptr %side_cell
  %stride = load i64, ptr %stride_cell
  %wider = mul i64 %expected, %side
  %equal = icmp eq i64 %stride, %expected
  %single = icmp sle i64 %side, 1
  %fine = or i1 %equal, %single
  br i1 %fine, label %check, label %refuse
fill:
  %new_left = phi i64 [%new_axes, %check], [%new_axis, %write]
  %new_stride = phi i64 [%item, %check], [%new_wider, %write]
  %filled = icmp eq i64 %new_left, 0
  br i1 %filled, label %accept, label %write
write:
  %new_axis = sub i64 %new_left, 1
  %new_side_cell = getelementptr i64, ptr %new_shape, i64 %new_axis
  %new_stride_cell = getelementptr i64, ptr %new_strides, i64 %new_axis
  %new_side = load i64, ptr %new_side_cell
  store i64 %new_stride, ptr %new_stride_cell
  %new_wider = mul i64 %new_stride, %new_side
  br label %fill
accept:
  ret i32 1
refuse:
  ret i32 0
}

; Temporary arrays. Each row has an arena, which is empty at the start of a launch: 64 bytes that hold the offset of its
; end and its size, and then blocks. A block is numba's MemInfo, with the block's own size added, and then the data. It
; is free once nothing refers to it. An allocation takes the first free block that is large enough, or adds one.

%Arena = type {i64, i64}
%Block = type {i64, ptr, ptr, ptr, i64, i64}  ; references, two unused, data, size of the data, size of the block

@fastrl_arenas = addrspace(3) global [64 x ptr] undef  ; one for each thread of a CUDA block

define ptr addrspace(3) @fastrl_own_arena() {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %cell = getelementptr ptr, ptr addrspace(3) @fastrl_arenas, i32 %thread
  ret ptr addrspace(3) %cell
}

define void @fastrl_open_arena(ptr %arenas, i64 %size, i64 %row) {
  %wanted = icmp sgt i64 %size, 0
  br i1 %wanted, label %open, label %end
open:
  %offset = mul i64 %row, %size
  %arena = getelementptr i8, ptr %arenas, i64 %offset
  %cell = call ptr addrspace(3) @fastrl_own_arena()
  store ptr %arena, ptr addrspace(3) %cell
  store i64 64, ptr %arena
  %size_cell = getelementptr %Arena, ptr %arena, i32 0, i32 1
  store i64 %size, ptr %size_cell
  br label %end
end:
  ret void
}

define ptr @NRT_MemInfo_alloc(i64 %size) noinline {
start:
  %cell = call ptr addrspace(3) @fastrl_own_arena()
  %arena = load ptr, ptr addrspace(3) %cell
  %used = load i64, ptr %arena
  %padded = add i64 %size, 127
  %needed = and i64 %padded, -64
  br label %search
search:
  %at = phi i64 [64, %start], [%next, %inspect]
  %block = getelementptr i8, ptr %arena, i64 %at
  %room_cell = getelementptr %Block, ptr %block, i32 0, i32 5
  %exists = icmp slt i64 %at, %used
  br i1 %exists, label %inspect, label %measure
inspect:
  %references = load i64, ptr %block
  %room = load i64, ptr %room_cell
  %next = add i64 %at, %room
  %free = icmp eq i64 %references, 0
  %large = icmp uge i64 %room, %needed
  %suits = and i1 %free, %large
  br i1 %suits, label %take, label %search
measure:
  %limit_cell = getelementptr %Arena, ptr %arena, i32 0, i32 1
  %limit = load i64, ptr %limit_cell
  %left = sub i64 %limit, %used
  %fits = icmp ule i64 %needed, %left
  br i1 %fits, label %grow, label %full
grow:
  %end = add i64 %used, %needed
  store i64 %end, ptr %arena
  store i64 %needed, ptr %room_cell
  br label %take
take:
  store i64 1, ptr %block
  %data = getelementptr i8, ptr %block, i64 64
  %data_cell = getelementptr %Block, ptr %block, i32 0, i32 3
  store ptr %data, ptr %data_cell
  %size_cell = getelementptr %Block, ptr %block, i32 0, i32 4
  store i64 %size, ptr %size_cell
  ret ptr %block
full:
  ret ptr null
}

define ptr @NRT_MemInfo_alloc_aligned(i64 %size, i32 %alignment) {
  %block = call ptr @NRT_MemInfo_alloc(i64 %size)
  ret ptr %block
}

define ptr @NRT_MemInfo_alloc_dtor(i64 %size, ptr %destructor) {
  %block = call ptr @NRT_MemInfo_alloc(i64 %size)
  ret ptr %block
}

define ptr @NRT_MemInfo_new_varsize_dtor(i64 %size, ptr %destructor) {
  %block = call ptr @NRT_MemInfo_alloc(i64 %size)
  ret ptr %block
}

; A list that grows moves to a new block, which stays taken until the launch ends.
define ptr @NRT_MemInfo_varsize_realloc(ptr %block, i64 %size) {
  %other = call ptr @NRT_MemInfo_alloc(i64 %size)
  %failed = icmp eq ptr %other, null
  br i1 %failed, label %full, label %move
move:
  %data_cell = getelementptr %Block, ptr %block, i32 0, i32 3
  %size_cell = getelementptr %Block, ptr %block, i32 0, i32 4
  %old = load ptr, ptr %data_cell
  %old_size = load i64, ptr %size_cell
  %grows = icmp slt i64 %old_size, %size
  %kept = select i1 %grows, i64 %old_size, i64 %size
  %data = getelementptr i8, ptr %other, i64 64
  call void @fastrl_copy(ptr %data, ptr %old, i64 %kept)
  store ptr %data, ptr %data_cell
  store i64 %size, ptr %size_cell
  ret ptr %data
full:
  ret ptr null
}

define void @fastrl_count(ptr %block, i64 %change) {
  %borrowed = icmp eq ptr %block, null
  br i1 %borrowed, label %end, label %count
count:
  %old = load i64, ptr %block
  %new = add i64 %old, %change
  store i64 %new, ptr %block
  br label %end
end:
  ret void
}

define void @NRT_incref(ptr %block) {
  call void @fastrl_count(ptr %block, i64 1)
  ret void
}

define void @NRT_decref(ptr %block) {
  call void @fastrl_count(ptr %block, i64 -1)
  ret void
}

; Bare memory, such as the copy that numba makes before it assigns an array to one that overlaps it.

define ptr @NRT_Allocate(i64 %size) {
  %block = call ptr @NRT_MemInfo_alloc(i64 %size)
  %failed = icmp eq ptr %block, null
  %data = getelementptr i8, ptr %block, i64 64
  %memory = select i1 %failed, ptr null, ptr %data
  ret ptr %memory
}

define void @NRT_Free(ptr %memory) {
  %block = getelementptr i8, ptr %memory, i64 -64
  store i64 0, ptr %block
  ret void
}
