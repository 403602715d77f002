/** The secret that this page sends with each request. It is never a cookie. */

const KEY = "mcpyard-secret";
const SESSION = "inspector/session";

/** A session dies with the hub, so all tabs may share it. A token lasts, so only this tab keeps it. */
const secret = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export const isSignedIn = () => secret() !== null;

export const authorization = (given = secret()) => ({ authorization: `Bearer ${given}` });

/** @param {string} code From a sign-in link. */
export async function redeem(code) {
  const response = await fetch(SESSION, { method: "POST", headers: authorization(code) });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  forget();
  localStorage.setItem(KEY, reply.secret);
}

/** @param {string} token */
export const useToken = (token) => sessionStorage.setItem(KEY, token);

export function forget() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
}

export async function signOut() {
  const headers = authorization(localStorage.getItem(KEY));
  forget();
  await fetch(SESSION, { method: "DELETE", headers });
}
