; The calls in progress. Each knows the memory that it holds and the way back to its entry, so a
; failed assertion or allocation frees the first and returns a status by the second.
; They are found by thread in a list, since code that is loaded without a linker has no TLS.

; The next call, the thread, its blocks, their number, the room for them, the first room, a jmp_buf.
%Call = type {ptr, i64, ptr, i64, i64, [32 x ptr], [64 x i64]}

@calls = internal global ptr null

declare i64 @pthread_self()
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn
declare ptr @memcpy(ptr, ptr, i64)

define internal ptr @enter(ptr %call) {
  %thread = call i64 @pthread_self()
  %thread.at = getelementptr %Call, ptr %call, i32 0, i32 1
  store i64 %thread, ptr %thread.at
  %blocks.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %first = getelementptr %Call, ptr %call, i32 0, i32 5
  store ptr %first, ptr %blocks.at
  %count.at = getelementptr %Call, ptr %call, i32 0, i32 3
  store i64 0, ptr %count.at
  %room.at = getelementptr %Call, ptr %call, i32 0, i32 4
  store i64 32, ptr %room.at
  call void @take_lock()
  %head = load ptr, ptr @calls
  store ptr %head, ptr %call
  store ptr %call, ptr @calls
  store atomic i32 0, ptr @lock release, align 4
  %jump = getelementptr %Call, ptr %call, i32 0, i32 6
  ret ptr %jump
}

; With the lock held: the pointer that leads to this thread's call.
define internal ptr @own_link() {
start:
  %me = call i64 @pthread_self()
  br label %look
look:
  %link = phi ptr [@calls, %start], [%call, %look]
  %call = load ptr, ptr %link
  %thread.at = getelementptr %Call, ptr %call, i32 0, i32 1
  %thread = load i64, ptr %thread.at
  %mine = icmp eq i64 %thread, %me
  br i1 %mine, label %found, label %look
found:
  ret ptr %link
}

define internal ptr @own_call() {
  call void @take_lock()
  %link = call ptr @own_link()
  %call = load ptr, ptr %link
  store atomic i32 0, ptr @lock release, align 4
  ret ptr %call
}

define internal void @free_room(ptr %call) {
start:
  %blocks.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %blocks = load ptr, ptr %blocks.at
  %first = getelementptr %Call, ptr %call, i32 0, i32 5
  %grown = icmp ne ptr %blocks, %first
  %own = select i1 %grown, ptr %blocks, ptr null
  call void @free(ptr %own)
  ret void
}

; What the call still holds are its results, which become the caller's.
define internal void @leave() {
  call void @take_lock()
  %link = call ptr @own_link()
  %call = load ptr, ptr %link
  %next = load ptr, ptr %call
  store ptr %next, ptr %link
  store atomic i32 0, ptr @lock release, align 4
  call void @free_room(ptr %call)
  ret void
}

define void @tilestep_fail(i32 %status) noreturn {
start:
  %call = call ptr @own_call()
  %blocks.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %blocks = load ptr, ptr %blocks.at
  %count.at = getelementptr %Call, ptr %call, i32 0, i32 3
  %count = load i64, ptr %count.at
  br label %test
test:
  %i = phi i64 [0, %start], [%following, %each]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %each, label %back
each:
  %slot = getelementptr ptr, ptr %blocks, i64 %i
  %block = load ptr, ptr %slot
  call void @free(ptr %block)
  %following = add i64 %i, 1
  br label %test
back:
  %jump = getelementptr %Call, ptr %call, i32 0, i32 6
  call void @_longjmp(ptr %jump, i32 %status)
  unreachable
}

; A null block is an allocation that failed.
define internal void @hold(ptr %block) {
start:
  %call = call ptr @own_call()
  %blocks.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %count.at = getelementptr %Call, ptr %call, i32 0, i32 3
  %room.at = getelementptr %Call, ptr %call, i32 0, i32 4
  %missing = icmp eq ptr %block, null
  br i1 %missing, label %refuse, label %note
note:
  %blocks = load ptr, ptr %blocks.at
  %count = load i64, ptr %count.at
  %slot = getelementptr ptr, ptr %blocks, i64 %count
  store ptr %block, ptr %slot
  %more = add i64 %count, 1
  store i64 %more, ptr %count.at
  %room = load i64, ptr %room.at
  %full = icmp eq i64 %more, %room
  br i1 %full, label %grow, label %done
grow:
  %bytes = mul i64 %room, 16
  %larger = call ptr @aligned_alloc(i64 8, i64 %bytes)
  %failed = icmp eq ptr %larger, null
  br i1 %failed, label %refuse, label %move
move:
  %used = mul i64 %room, 8
  call ptr @memcpy(ptr %larger, ptr %blocks, i64 %used)
  call void @free_room(ptr %call)
  store ptr %larger, ptr %blocks.at
  %twice = mul i64 %room, 2
  store i64 %twice, ptr %room.at
  br label %done
done:
  ret void
refuse:
  call void @tilestep_fail(i32 $out_of_memory)
  unreachable
}

; The block may be one that the caller made, and that the source frees.
define internal void @let_go(ptr %block) {
start:
  %call = call ptr @own_call()
  %blocks.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %blocks = load ptr, ptr %blocks.at
  %count.at = getelementptr %Call, ptr %call, i32 0, i32 3
  %count = load i64, ptr %count.at
  br label %test
test:
  %left = phi i64 [%count, %start], [%i, %each]
  %more = icmp ne i64 %left, 0
  br i1 %more, label %each, label %done
each:
  %i = sub i64 %left, 1
  %slot = getelementptr ptr, ptr %blocks, i64 %i
  %held = load ptr, ptr %slot
  %same = icmp eq ptr %held, %block
  br i1 %same, label %remove, label %test
remove:
  %fewer = sub i64 %count, 1
  %last.at = getelementptr ptr, ptr %blocks, i64 %fewer
  %last = load ptr, ptr %last.at
  store ptr %last, ptr %slot
  store i64 %fewer, ptr %count.at
  br label %done
done:
  ret void
}

define ptr @_mlir_memref_to_llvm_aligned_alloc(i64 %alignment, i64 %size) {
  %block = call ptr @aligned_alloc(i64 %alignment, i64 %size)
  call void @hold(ptr %block)
  ret ptr %block
}

define void @_mlir_memref_to_llvm_free(ptr %block) {
  call void @let_go(ptr %block)
  call void @free(ptr %block)
  ret void
}
