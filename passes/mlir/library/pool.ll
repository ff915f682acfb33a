; The threads of a library. The caller is worker 0, and worker i is always the same thread.
; One fork has the pool at a time. A caller that finds it busy does all of its own work.

; A number that changes, and whether the one thread that waits for the change is asleep.
%Signal = type {i32, i32}
; What the caller writes: the start signal, the routine, its frame, the count of indices and that
; of threads, and the thread's handle. Then the worker's signal of the end, which lies 128 bytes on
; since cores fetch lines in pairs.
%Worker = type {%Signal, ptr, ptr, i64, i64, i64, [80 x i8], %Signal, [120 x i8]}

@workers = internal global [$most_threads x %Worker] zeroinitializer, align 128
; Whether a fork has the pool, and the threads that it has besides the caller.
@pool = internal global {i32, i32, [120 x i8]} zeroinitializer, align 128
; The cores that the process had at first, and how often a waiter looks before it yields its own.
@manner = internal global {i32, i32, [120 x i8]} zeroinitializer, align 128

declare i64 @syscall(i64, ...)
declare i32 @sched_yield()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @__sched_cpucount(i64, ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sigfillset(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

define internal i64 @nanoseconds() {
  %time = alloca {i64, i64}
  call i32 @clock_gettime(i32 1, ptr %time) ; CLOCK_MONOTONIC
  %both = load {i64, i64}, ptr %time
  %seconds = extractvalue {i64, i64} %both, 0
  %rest = extractvalue {i64, i64} %both, 1
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %rest
  ret i64 %sum
}

; Whether the signal changed during a short spin.
define internal i1 @spin(ptr %signal, i32 %old) {
start:
  %looks = load atomic i32, ptr getelementptr (i32, ptr @manner, i64 1) monotonic, align 4
  br label %look
look:
  %i = phi i32 [0, %start], [%next, %pause]
  %value = load atomic i32, ptr %signal acquire, align 4
  %changed = icmp ne i32 %value, %old
  br i1 %changed, label %done, label %pause
pause:
  call void $pause
  %next = add i32 %i, 1
  %more = icmp ult i32 %next, %looks
  br i1 %more, label %look, label %done
done:
  ret i1 %changed
}

; Spins for 2 ms, which spans the gaps between layers and between calls, and then sleeps.
define internal void @await(ptr %signal, i32 %old) {
start:
  %soon = call i1 @spin(ptr %signal, i32 %old)
  br i1 %soon, label %done, label %linger
linger:
  %since = call i64 @nanoseconds()
  br label %yield
yield:
  call i32 @sched_yield()
  %changed = call i1 @spin(ptr %signal, i32 %old)
  br i1 %changed, label %done, label %clock
clock:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %patient = icmp slt i64 %waited, 2000000
  br i1 %patient, label %yield, label %retire
retire:
  %asleep = getelementptr %Signal, ptr %signal, i32 0, i32 1
  store atomic i32 1, ptr %asleep monotonic, align 4
  fence seq_cst
  %expected = zext i32 %old to i64
  br label %check
check:
  %value = load atomic i32, ptr %signal acquire, align 4
  %same = icmp eq i32 %value, %old
  br i1 %same, label %sleep, label %rise
sleep:
  ; FUTEX_WAIT_PRIVATE
  call i64 (i64, ...) @syscall(i64 $futex, ptr %signal, i64 128, i64 %expected, ptr null)
  br label %check
rise:
  store atomic i32 0, ptr %asleep monotonic, align 4
  br label %done
done:
  ret void
}

; Changes the signal. A fence and @wake must follow.
define internal void @advance(ptr %signal) {
  %old = load atomic i32, ptr %signal monotonic, align 4
  %new = add i32 %old, 1
  store atomic i32 %new, ptr %signal release, align 4
  ret void
}

define internal void @wake(ptr %signal) {
start:
  %asleep.at = getelementptr %Signal, ptr %signal, i32 0, i32 1
  %asleep = load atomic i32, ptr %asleep.at monotonic, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %done, label %call
call:
  call i64 (i64, ...) @syscall(i64 $futex, ptr %signal, i64 129, i64 1) ; FUTEX_WAKE_PRIVATE
  br label %done
done:
  ret void
}

; With fewer threads than indices, each takes every `team`-th one.
define internal void @work(ptr %routine, ptr %frame, i64 %first, i64 %team, i64 %count) {
start:
  br label %test
test:
  %index = phi i64 [%first, %start], [%next, %each]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %each, label %done
each:
  call void %routine(i64 %index, ptr %frame)
  %next = add i64 %index, %team
  br label %test
done:
  ret void
}

; The life of a worker. A null routine ends it.
define internal ptr @serve(ptr %argument) {
start:
  %number = ptrtoint ptr %argument to i64
  %worker = getelementptr %Worker, ptr @workers, i64 %number
  %end = getelementptr %Worker, ptr %worker, i32 0, i32 7
  br label %idle
idle:
  %served = phi i32 [0, %start], [%ticket, %run]
  call void @await(ptr %worker, i32 %served)
  %job.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %job = load {ptr, ptr, i64, i64}, ptr %job.at
  %routine = extractvalue {ptr, ptr, i64, i64} %job, 0
  %dismissed = icmp eq ptr %routine, null
  br i1 %dismissed, label %done, label %run
run:
  %frame = extractvalue {ptr, ptr, i64, i64} %job, 1
  %count = extractvalue {ptr, ptr, i64, i64} %job, 2
  %team = extractvalue {ptr, ptr, i64, i64} %job, 3
  call void @work(ptr %routine, ptr %frame, i64 %number, i64 %team, i64 %count)
  %ticket = add i32 %served, 1
  store atomic i32 %ticket, ptr %end release, align 4
  fence seq_cst
  call void @wake(ptr %end)
  br label %idle
done:
  ret ptr null
}

define internal i1 @take_pool() {
  %outcome = cmpxchg ptr @pool, i32 0, i32 1 acquire monotonic
  %taken = extractvalue {i32, i1} %outcome, 1
  ret i1 %taken
}

define internal i64 @team_size() {
  %others = load i32, ptr getelementptr (i32, ptr @pool, i64 1)
  %wide = zext i32 %others to i64
  %size = add i64 %wide, 1
  ret i64 %size
}

define internal i64 @cores() {
start:
  %mask = alloca [128 x i64]
  %known = load i32, ptr @manner
  %unknown = icmp eq i32 %known, 0
  br i1 %unknown, label %ask, label %done
ask:
  store [128 x i64] zeroinitializer, ptr %mask
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  %counted = call i32 @__sched_cpucount(i64 1024, ptr %mask)
  store i32 %counted, ptr @manner
  br label %done
done:
  %cores = phi i32 [%known, %start], [%counted, %ask]
  %wide = zext i32 %cores to i64
  ret i64 %wide
}

; Starts threads until the pool has `wanted` with the caller, or the system refuses one.
; They take the caller's affinity, and none of the program's signals.
define void @tilestep_start_workers(i64 %wanted) cold noinline {
start:
  %all = alloca [16 x i64]
  %former = alloca [16 x i64]
  call i64 @cores()
  call i32 @sigfillset(ptr %all)
  call i32 @pthread_sigmask(i32 2, ptr %all, ptr %former) ; SIG_SETMASK
  br label %test
test:
  %number = call i64 @team_size()
  %more = icmp slt i64 %number, %wanted
  br i1 %more, label %create, label %done
create:
  %worker = getelementptr %Worker, ptr @workers, i64 %number
  store %Worker zeroinitializer, ptr %worker
  %handle = getelementptr %Worker, ptr %worker, i32 0, i32 5
  %argument = inttoptr i64 %number to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @serve, ptr %argument)
  %refused = icmp ne i32 %error, 0
  br i1 %refused, label %done, label %count
count:
  %others = trunc i64 %number to i32
  store i32 %others, ptr getelementptr (i32, ptr @pool, i64 1)
  br label %test
done:
  call i32 @pthread_sigmask(i32 2, ptr %former, ptr null)
  ret void
}

; With more threads than cores, a waiter holds up the thread that it waits for, so it yields at once.
define internal void @set_manner(i64 %team) {
start:
  %cores = call i64 @cores()
  %crowded = icmp sgt i64 %team, %cores
  %looks = select i1 %crowded, i32 1, i32 2048
  %looks.at = getelementptr i32, ptr @manner, i64 1
  %old = load atomic i32, ptr %looks.at monotonic, align 4
  %same = icmp eq i32 %old, %looks
  br i1 %same, label %done, label %change
change:
  store atomic i32 %looks, ptr %looks.at monotonic, align 4
  br label %done
done:
  ret void
}

; Starts workers 1 to `team` - 1. One fence serves them all, so that their cache misses overlap.
define internal void @hand_out(ptr %routine, ptr %frame, i64 %count, i64 %team) {
start:
  %job.0 = insertvalue {ptr, ptr, i64, i64} poison, ptr %routine, 0
  %job.1 = insertvalue {ptr, ptr, i64, i64} %job.0, ptr %frame, 1
  %job.2 = insertvalue {ptr, ptr, i64, i64} %job.1, i64 %count, 2
  %job = insertvalue {ptr, ptr, i64, i64} %job.2, i64 %team, 3
  br label %post.test
post.test:
  %i = phi i64 [1, %start], [%i.next, %post]
  %i.more = icmp slt i64 %i, %team
  br i1 %i.more, label %post, label %posted
post:
  %worker = getelementptr %Worker, ptr @workers, i64 %i
  %job.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  store {ptr, ptr, i64, i64} %job, ptr %job.at
  call void @advance(ptr %worker)
  %i.next = add i64 %i, 1
  br label %post.test
posted:
  fence seq_cst
  br label %wake.test
wake.test:
  %j = phi i64 [1, %posted], [%j.next, %wake]
  %j.more = icmp slt i64 %j, %team
  br i1 %j.more, label %wake, label %done
wake:
  %sleeper = getelementptr %Worker, ptr @workers, i64 %j
  call void @wake(ptr %sleeper)
  %j.next = add i64 %j, 1
  br label %wake.test
done:
  ret void
}

; Runs `routine(index, frame)` once for each index below `count`.
define void @tilestep_fork(ptr %routine, ptr %frame, i64 %count) {
start:
  %taken = call i1 @take_pool()
  br i1 %taken, label %muster, label %alone
alone:
  call void @work(ptr %routine, ptr %frame, i64 0, i64 1, i64 %count)
  ret void
muster:
  %wanted = call i64 @llvm.smin.i64(i64 %count, i64 $most_threads)
  %present = call i64 @team_size()
  %short = icmp slt i64 %present, %wanted
  br i1 %short, label %hire, label %run
hire:
  call void @tilestep_start_workers(i64 %wanted)
  br label %run
run:
  %size = call i64 @team_size()
  %team = call i64 @llvm.smin.i64(i64 %size, i64 %wanted)
  call void @set_manner(i64 %team)
  call void @hand_out(ptr %routine, ptr %frame, i64 %count, i64 %team)
  call void @work(ptr %routine, ptr %frame, i64 0, i64 %team, i64 %count)
  br label %test
test:
  %i = phi i64 [1, %run], [%next, %join]
  %more = icmp slt i64 %i, %team
  br i1 %more, label %join, label %done
join:
  %worker = getelementptr %Worker, ptr @workers, i64 %i
  %end = getelementptr %Worker, ptr %worker, i32 0, i32 7
  %ticket = load atomic i32, ptr %worker monotonic, align 4
  %before = sub i32 %ticket, 1
  call void @await(ptr %end, i32 %before)
  %next = add i64 %i, 1
  br label %test
done:
  store atomic i32 0, ptr @pool release, align 4
  ret void
}

; Ends the threads before their code is unloaded, and keeps the pool so that no more start.
; The pool can be busy only if the process is exiting beside a call, and is then left alone.
define void @tilestep_stop_workers() {
start:
  %taken = call i1 @take_pool()
  br i1 %taken, label %dismiss, label %done
dismiss:
  %team = call i64 @team_size()
  call void @hand_out(ptr null, ptr null, i64 0, i64 %team)
  br label %test
test:
  %i = phi i64 [1, %dismiss], [%next, %join]
  %more = icmp slt i64 %i, %team
  br i1 %more, label %join, label %done
join:
  %handle.at = getelementptr %Worker, ptr @workers, i64 %i, i32 5
  %handle = load i64, ptr %handle.at
  call i32 @pthread_join(i64 %handle, ptr null)
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}

; For the child of a `fork`, which has none of its parent's threads.
define void @tilestep_forget_workers() {
  store {i32, i32} zeroinitializer, ptr @pool
  store i32 0, ptr @manner
  ret void
}
