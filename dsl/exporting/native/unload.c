/* Workers must end before dlclose unmaps their code. The pool stays taken, so a later call runs alone. */
__attribute__((destructor)) static void fz_stop_workers(void) {
    if (__atomic_exchange_n(&pool.busy, 1, __ATOMIC_ACQUIRE)) return; /* the process is exiting during a call */
    STORE(pool.job, ((pool.job >> 16) + 1) << 16);
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
    for (int n = 0; n < pool.started; n++) pthread_join(pool.workers[n], 0);
}
