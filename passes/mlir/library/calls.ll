; The calls in progress. Each knows the memory that it holds and the way back to its entry, so a
; failed assertion or allocation frees the first and returns a status by the second.
; A thread finds its call by a pthread key, since code that is loaded without a linker has no TLS.

; Its workspace, its thread count, its results of dynamic shape, and a jmp_buf.
%Call = type {%Workspace, i64, ptr, [64 x i64]}
; The memory and its size in bytes, which is negative if the call is to allocate. The sizes follow.
%Result = type {ptr, i64}

@key = internal global i32 0
; How many are in progress. It is far below zero while there is no key.
@calls = internal global i64 -4611686018427387904, align 128

declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_key_delete(i32)
declare i32 @pthread_setspecific(i32, ptr)
declare ptr @pthread_getspecific(i32)
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn
declare ptr @memcpy(ptr, ptr, i64)

define void @tilestep_open() {
start:
  %error = call i32 @pthread_key_create(ptr @key, ptr null)
  %refused = icmp ne i32 %error, 0
  br i1 %refused, label %done, label %admit
admit:
  store atomic i64 0, ptr @calls release, align 8
  br label %done
done:
  ret void
}

; A process may exit while other threads are in calls, which then still need the key.
define void @tilestep_close() {
start:
  %outcome = cmpxchg ptr @calls, i64 0, i64 -4611686018427387904 acq_rel monotonic
  %unused = extractvalue {i64, i1} %outcome, 1
  br i1 %unused, label %delete, label %done
delete:
  %key = load i32, ptr @key
  call i32 @pthread_key_delete(i32 %key)
  br label %done
done:
  call void @tilestep_trim()
  ret void
}

define internal ptr @own_call() {
  %key = load i32, ptr @key
  %call = call ptr @pthread_getspecific(i32 %key)
  ret ptr %call
}

define internal void @free_results(ptr %results, i64 %count) {
start:
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %each], [%next, %discard]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %each, label %done
each:
  %next = add i64 %i, 1
  %slot = getelementptr ptr, ptr %results, i64 %i
  %result = load ptr, ptr %slot
  %room.at = getelementptr %Result, ptr %result, i32 0, i32 1
  %room = load i64, ptr %room.at
  %ours = icmp slt i64 %room, 0
  br i1 %ours, label %discard, label %test
discard:
  %memory = load ptr, ptr %result
  call void @free(ptr %memory)
  store ptr null, ptr %result
  br label %test
done:
  ret void
}

define internal i32 @attempt(ptr %call, ptr %body, ptr %words) noinline {
start:
  %jump = getelementptr %Call, ptr %call, i32 0, i32 3
  %status = call i32 @_setjmp(ptr %jump) returns_twice
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %back, label %run
run:
  call void %body(ptr %words)
  ret i32 0
back:
  ret i32 %status
}

; Runs `body(words)` as a call, and returns its status.
define i32 @tilestep_as_call(ptr %body, ptr %words, i64 %threads, ptr %results, i64 %count) {
start:
  %call = alloca %Call, align 16
  %others = atomicrmw add ptr @calls, i64 1 acquire
  %closed = icmp slt i64 %others, 0
  br i1 %closed, label %done, label %register
register:
  %key = load i32, ptr @key
  %error = call i32 @pthread_setspecific(i32 %key, ptr %call)
  %refused = icmp ne i32 %error, 0
  br i1 %refused, label %done, label %run
run:
  %threads.at = getelementptr %Call, ptr %call, i32 0, i32 1
  store i64 %threads, ptr %threads.at
  %results.at = getelementptr %Call, ptr %call, i32 0, i32 2
  store ptr %results, ptr %results.at
  call void @tilestep_mark(i64 $call_mark)
  call void @open_workspace(ptr %call)
  %status = call i32 @attempt(ptr %call, ptr %body, ptr %words)
  %succeeded = icmp eq i32 %status, 0
  call void @close_workspace(ptr %call, i1 %succeeded)
  call void @tilestep_mark(i64 0)
  br i1 %succeeded, label %done, label %undo
undo:
  call void @free_results(ptr %results, i64 %count)
  br label %done
done:
  %outcome = phi i32 [$out_of_memory, %start], [$out_of_memory, %register], [0, %run], [%status, %undo]
  atomicrmw sub ptr @calls, i64 1 release
  ret i32 %outcome
}

; Only the calling thread may fail, so no forked routine may assert or allocate.
define void @tilestep_fail(i32 %status) noreturn cold {
  %call = call ptr @own_call()
  %jump = getelementptr %Call, ptr %call, i32 0, i32 3
  call void @_longjmp(ptr %jump, i32 %status)
  unreachable
}

define internal void @require(i1 %holds, i32 %status) {
start:
  br i1 %holds, label %done, label %fail
fail:
  call void @tilestep_fail(i32 %status)
  unreachable
done:
  ret void
}

; It stays the same throughout a call.
define i64 @tilestep_threads() {
  %call = call ptr @own_call()
  %threads.at = getelementptr %Call, ptr %call, i32 0, i32 1
  %threads = load i64, ptr %threads.at
  ret i64 %threads
}

; The product, if the size is not negative and sums of a few such products cannot overflow.
define i64 @tilestep_times(i64 %bytes, i64 %size) {
  %both = call {i64, i1} @llvm.umul.with.overflow.i64(i64 %bytes, i64 %size)
  %product = extractvalue {i64, i1} %both, 0
  %wrapped = extractvalue {i64, i1} %both, 1
  %largest = call i64 @llvm.umax.i64(i64 %product, i64 %size)
  %modest = icmp ult i64 %largest, 1152921504606846976
  %valid = select i1 %wrapped, i1 false, i1 %modest
  call void @require(i1 %valid, i32 $bad_shape)
  ret i64 %product
}

; Likewise for an input, which must fit the address space even if its empty axes were not empty.
; That leaves the products of its sizes and a layer's channels room in 64 bits.
define i64 @tilestep_span(i64 %bytes, i64 %size) {
  %counted = call i64 @llvm.umax.i64(i64 %size, i64 1)
  %span = call i64 @tilestep_times(i64 %bytes, i64 %counted)
  %addressable = icmp ult i64 %span, 140737488355328
  call void @require(i1 %addressable, i32 $bad_shape)
  ret i64 %span
}

define ptr @_mlir_memref_to_llvm_aligned_alloc(i64 %alignment, i64 %bytes) {
  %call = call ptr @own_call()
  call i64 @tilestep_times(i64 1, i64 %bytes)
  %buffer = call ptr @take(ptr %call, i64 %alignment, i64 %bytes)
  %granted = icmp ne ptr %buffer, null
  call void @require(i1 %granted, i32 $out_of_memory)
  ret ptr %buffer
}

define void @_mlir_memref_to_llvm_free(ptr %buffer) {
  %call = call ptr @own_call()
  call void @give_back(ptr %call, ptr %buffer)
  ret void
}

define internal ptr @own_result(i64 %number) {
  %call = call ptr @own_call()
  %results.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %results = load ptr, ptr %results.at
  %slot = getelementptr ptr, ptr %results, i64 %number
  %result = load ptr, ptr %slot
  ret ptr %result
}

; Where to compute a result. If the caller's memory is too small the call still goes on, in working
; memory, so that it can tell the sizes of all results.
define ptr @tilestep_result(i64 %number, i64 %bytes) {
start:
  %result = call ptr @own_result(i64 %number)
  %room.at = getelementptr %Result, ptr %result, i32 0, i32 1
  %room = load i64, ptr %room.at
  %ours = icmp slt i64 %room, 0
  br i1 %ours, label %allocate, label %lent
allocate:
  %some = call i64 @llvm.umax.i64(i64 %bytes, i64 1)
  %lines = call i64 @round_up(i64 %some, i64 64)
  %new = call ptr @aligned_alloc(i64 64, i64 %lines)
  %granted = icmp ne ptr %new, null
  call void @require(i1 %granted, i32 $out_of_memory)
  store ptr %new, ptr %result
  ret ptr %new
lent:
  %fits = icmp sle i64 %bytes, %room
  br i1 %fits, label %direct, label %aside
direct:
  %memory = load ptr, ptr %result
  ret ptr %memory
aside:
  %buffer = call ptr @_mlir_memref_to_llvm_aligned_alloc(i64 64, i64 %bytes)
  ret ptr %buffer
}

; Copies a result into its place, unless it was computed there.
define void @tilestep_deliver(i64 %number, ptr %data, i64 %bytes) {
start:
  %result = call ptr @own_result(i64 %number)
  %memory = load ptr, ptr %result
  %same = icmp eq ptr %memory, %data
  %exists = icmp ne ptr %memory, null
  %placed = and i1 %same, %exists
  br i1 %placed, label %done, label %copy
copy:
  %room.at = getelementptr %Result, ptr %result, i32 0, i32 1
  %room = load i64, ptr %room.at
  %fits = icmp ule i64 %bytes, %room ; as does anything, if the room is negative
  call void @require(i1 %fits, i32 $result_too_large)
  %place = call ptr @tilestep_result(i64 %number, i64 %bytes)
  call ptr @memcpy(ptr %place, ptr %data, i64 %bytes)
  br label %done
done:
  ret void
}
