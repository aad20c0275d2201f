-- Runs once, on an empty volume. The password goes to a role that owns one database and no more;
-- the superuser is left with the container's own socket.
\getenv password POSTGRES_PASSWORD
CREATE ROLE harness LOGIN PASSWORD :'password';
CREATE DATABASE harness OWNER harness;
ALTER ROLE CURRENT_USER PASSWORD NULL;
