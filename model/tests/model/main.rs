mod checks;
mod estimates;
mod folders;
mod properties;
mod zoo;
