import java.net.HttpURLConnection;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Fetch.java LIBRARY URL...: gets each URL with that library's defaults, and prints what came. */
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        for (int index = 1; index < arguments.length; index++) {
            var uri = URI.create(arguments[index]);
            if (arguments[0].equals("HttpClient")) {
                var request = HttpRequest.newBuilder(uri).build();
                var response = HttpClient.newHttpClient().send(request, BodyHandlers.ofString());
                show(response.statusCode(), response.body());
            } else {
                var connection = (HttpURLConnection) uri.toURL().openConnection();
                connection.setReadTimeout(5000);
                int status = connection.getResponseCode();
                var body = status < 400 ? connection.getInputStream() : connection.getErrorStream();
                show(status, new String(body.readAllBytes()));
            }
        }
    }

    private static void show(int status, String text) {
        System.out.println(text + "\nstatus " + status);
    }
}
