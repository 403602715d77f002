/** Work that repeats for as long as someone is looking. */

import { isAbort } from "./api.js";

/**
 * Runs the work now, and again some seconds after each end, until the signal ends.
 * A hidden tab rests, because a browser has only six connections for all the tabs of one hub.
 * @param {AbortSignal} signal @param {number} seconds
 * @param {(signal: AbortSignal) => Promise<unknown>} work
 * @param {(error: unknown) => void} onError
 * @returns {() => void} Runs it again at once.
 */
export function repeat(signal, seconds, work, onError) {
  let turn = new AbortController();
  let timer = 0;

  async function begin() {
    turn.abort();
    clearTimeout(timer);
    if (signal.aborted || document.hidden) return;
    turn = new AbortController();
    const mine = turn.signal;
    try {
      await work(mine);
    } catch (error) {
      if (!isAbort(error)) onError(error);
    }
    if (!mine.aborted) timer = setTimeout(begin, seconds * 1000);
  }

  signal.addEventListener("abort", begin);
  document.addEventListener("visibilitychange", begin, { signal });
  begin();
  return begin;
}

/**
 * Gives a signal that ends with the outer one, or when the next is asked for.
 * @param {AbortSignal} outer
 */
export function turns(outer) {
  let current = new AbortController();
  return () => {
    current.abort();
    current = new AbortController();
    return AbortSignal.any([outer, current.signal]);
  };
}

/** Many calls close together make one, a little later. @param {number} ms @param {() => void} work */
export function gathered(ms, work) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      isDue = false;
      work();
    }, ms);
  };
}
